"""Fitting the model to embedded examples with transformers' Trainer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from ovd_corpus.hardware import default_device, fastest_dtype
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_pipeline.captioning.style_model import (
    IGNORED,
    StyleModel,
    save_style_model,
    style_phrase,
    training_text,
)
from ovd_pipeline.jobs.captioner.settings import StyleSettings

MAX_HELD_OUT = 5000


class TrainingFiles(NamedTuple):
    embeddings: Path
    tables: dict[Path, int]  # of examples, each with its number of crops
    language_model: Path
    checkpoints: Path
    out: Path


@dataclass
class Examples:
    """A dataset of (image embedding, style, text)."""

    embeddings: np.ndarray
    table: pa.Table
    rows: np.ndarray
    crops: np.ndarray  # the embedding of each of those rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, str, str]:
        row = int(self.rows[index])
        return (
            self.embeddings[self.crops[index]],
            self.table["style"][row].as_py(),
            self.table["text"][row].as_py(),
        )


@dataclass
class Collator:
    tokenizer: Any
    max_tokens: int

    def __call__(self, examples: Sequence[tuple[np.ndarray, str, str]]) -> dict[str, torch.Tensor]:
        images, styles, texts = zip(*examples, strict=True)
        prompts = self.tokenizer([style_phrase(style) for style in styles]).input_ids
        answers = self.tokenizer([training_text(text) for text in texts], split_special_tokens=True).input_ids
        tokens = []
        labels = []
        for prompt, answer in zip(prompts, answers, strict=True):
            answer = [*answer, self.tokenizer.eos_token_id][: self.max_tokens]  # a cut text teaches no ending
            tokens.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([IGNORED] * len(prompt) + answer))
        return {
            "images": torch.from_numpy(np.stack(images)).float(),
            "tokens": pad_sequence(tokens, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }


def split_examples(
    embeddings: np.ndarray, table: pa.Table, settings: StyleSettings
) -> tuple[Examples, Examples]:
    """Training and held-out examples. All the captions of one crop go the same way."""
    crops = table["crop"].to_numpy()
    if len(embeddings) < 2:
        raise UserError("training a captioner needs at least two captioned crops")
    count = math.ceil(min(settings.held_out, MAX_HELD_OUT / len(crops)) * (len(embeddings) - 1))
    is_held = np.isin(
        crops, np.random.default_rng(settings.seed).choice(len(embeddings), count, replace=False)
    )
    training, held_out = (
        Examples(embeddings, table, np.flatnonzero(rows), crops[rows]) for rows in (~is_held, is_held)
    )
    return training, held_out


def train_and_save(files: TrainingFiles, image_encoder: ModelRef, settings: StyleSettings) -> None:
    """Every process runs this. It continues from a checkpoint, if there is one."""
    embeddings = np.load(files.embeddings, mmap_mode="r")  # so that the processes share one copy
    table = _read_examples(files.tables)
    language_model = files.language_model
    work = files.checkpoints
    set_seed(settings.seed)
    training, held_out = split_examples(embeddings, table, settings)
    sample = torch.from_numpy(embeddings[:: max(1, len(embeddings) // 10_000)].astype(np.float32))
    pretrained = AutoModelForCausalLM.from_pretrained(language_model, dtype=torch.float32)
    model = StyleModel(pretrained, sample.mean(0), sample.std(0).clamp(min=1e-4))
    tokenizer = AutoTokenizer.from_pretrained(language_model)
    trainer = _Trainer(model, _arguments(settings, work), Collator(tokenizer, settings.max_tokens), training)

    losses = {"before": trainer.evaluate(held_out)["eval_loss"]}
    # The Trainer writes its state last, so a checkpoint that has one is whole.
    whole = sorted(work.glob("checkpoint-*/trainer_state.json"), key=lambda path: path.stat().st_mtime)
    trainer.train(resume_from_checkpoint=str(whole[-1].parent) if whole else None)
    losses["after"] = trainer.evaluate(held_out)["eval_loss"]
    held_out.crops = np.random.default_rng(settings.seed).permutation(held_out.crops)
    losses["images_shuffled"] = trainer.evaluate(held_out)["eval_loss"]
    if not math.isfinite(losses["after"]):
        raise UserError("training diverged: use another --out, and lower --set learning_rate")
    if trainer.is_world_process_zero():
        save_style_model(files.out, model, tokenizer, image_encoder, losses)


def _read_examples(tables: dict[Path, int]) -> pa.Table:
    """As one table, whose crops are numbered throughout."""
    parts = []
    first = 0
    for path, crops in tables.items():
        table = pq.ParquetFile(path).read()
        parts.append(table.set_column(0, "crop", pa.array(np.add(table["crop"].to_numpy(), first))))
        first += crops
    return pa.concat_tables(parts).combine_chunks()


class _Trainer(Trainer):
    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """safetensors refuses the tied head and embedding unless they are separate copies."""
        super()._save(output_dir, {key: value.clone() for key, value in self.model.state_dict().items()})


def _arguments(settings: StyleSettings, work: Path) -> TrainingArguments:
    is_joined = torch.distributed.is_initialized()
    devices = torch.distributed.get_world_size() if is_joined else 1
    device = default_device()
    on_gpu = device.type == "cuda"
    dtype = fastest_dtype(device) if device.type != "mps" else torch.float32
    accumulation = math.ceil(settings.batch / (settings.device_batch * devices))
    return TrainingArguments(
        output_dir=str(work),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=math.ceil(settings.batch / (accumulation * devices)),
        per_device_eval_batch_size=min(settings.batch, settings.device_batch),
        gradient_accumulation_steps=accumulation,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=min(0.5, settings.warmup_epochs / settings.epochs),  # below 1, a share of all steps
        weight_decay=0.01,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        ddp_backend=torch.distributed.get_backend() if is_joined else None,
        ddp_find_unused_parameters=False,
        use_cpu=not on_gpu,
        dataloader_num_workers=4 if on_gpu else 0,
        dataloader_pin_memory=on_gpu,
        save_steps=500,
        save_total_limit=2,
        logging_steps=100,
        prediction_loss_only=True,
        remove_unused_columns=False,
        report_to="none",
        seed=settings.seed,
    )
