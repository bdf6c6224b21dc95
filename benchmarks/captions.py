"""Captioning real crops, beside transformers' generate() with the same weights, precision and sampling."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import torch

from benchmarks.measure import Result, timed
from benchmarks.own_crop import Item, Judge, choose_items
from ovd_corpus.hardware import choose_dtype, default_device
from ovd_manifests.store import Store
from ovd_pipeline.captioning.files import captioner_folder
from ovd_pipeline.captioning.phrases import answer_opening
from ovd_pipeline.captioning.pretrained import Pretrained, load_model
from ovd_pipeline.captioning.vocabulary import Vocabulary
from ovd_pipeline.datasets.spec import Spec, load_dataset
from ovd_pipeline.job import run_job
from ovd_pipeline.runner import Runner
from ovd_pipeline.settings import CaptionSettings
from ovd_pipeline.task import Task


class RateRunner(Runner):
    """Notes the captioning rate of all workers, apart from loading and, on a GPU, the units that compile."""

    rate = 0.0

    def run(self, task: Task, units: Sequence[int]) -> None:
        super().run(task, units)
        if task.name == "captions":
            first, receipts = self.hardware.gpus, task.receipts()
            seconds = sum(receipt.seconds for receipt in receipts[first:])
            self.rate = sum(task.sizes[first:]) / seconds * min(self.hardware.workers, len(receipts))


def item_dataset(items: list[Item], folder: Path, overrides: Sequence[str]) -> Spec:
    """The items, in order, as a COCO-style file."""
    content = {
        "images": [{"id": at, "file_name": item.path.name} for at, item in enumerate(items)],
        "categories": [{"id": name, "name": name} for name in sorted({item.name for item in items})],
        "annotations": [
            {"id": item.key, "image_id": at, "category_id": item.name, "bbox": item.box}
            for at, item in enumerate(items)
        ],
    }
    Store(folder).write("boxes.json", json.dumps(content).encode())
    options = {"images": [str(items[0].path.parent)]}
    return load_dataset(str(folder / "boxes.json"), overrides=overrides, options=options).spec


def pipeline_captions(items: list[Item], overrides: Sequence[str]) -> tuple[list[list[str]], float]:
    """The items' captions and the objects/s, from the job that `ovd-pipeline captions` runs."""
    with tempfile.TemporaryDirectory() as folder, RateRunner() as runner:
        run_job(
            item_dataset(items, Path(folder), overrides), Store(f"{folder}/out"), runner, with_captions=True
        )
        return pq.read_table(f"{folder}/out/captions")["captions"].to_pylist(), runner.rate


class Generate:
    """The baseline. It stops at the same tokens, but keeps repeats and cut-off samples, and never retries."""

    def __init__(self) -> None:
        self.settings, device = CaptionSettings(), default_device()
        folder = captioner_folder(self.settings.captioner)
        self.plain = Pretrained(*load_model(folder, device, choose_dtype(device)), self.settings.prompt)
        self.plain.tokenizer.padding_side = "left"
        self.vocabulary = Vocabulary(self.plain.tokenizer, self.plain.end_tokens, self.settings)

    def __call__(self, items: list[Item]) -> list[list[str]]:
        settings, plain, count = self.settings, self.plain, self.settings.captions_per_object
        inputs = plain.processor(
            text=[plain.template + answer_opening(item.name) for item in items],
            images=[[item.crop()] for item in items],
            padding=True,
            return_tensors="pt",
        ).to(plain.model.device, plain.model.dtype)
        tokens = plain.model.generate(
            **inputs,
            do_sample=True,
            num_return_sequences=count,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            max_new_tokens=settings.max_tokens,
            suppress_tokens=self.vocabulary.barred,
            eos_token_id=[*plain.end_tokens, *plain.tokenizer(".", add_special_tokens=False).input_ids],
        )[:, inputs.input_ids.shape[1] :].view(len(items), count, -1)
        return [
            [item.name + self.vocabulary.decode(row) for row in rows]
            for item, rows in zip(items, tokens.tolist(), strict=True)
        ]


def run(data: Path) -> Iterator[Result]:
    on_gpu = torch.cuda.is_available()
    batches = (8, 8, 16, 32, 64, 128) if on_gpu else (1, 3, 4, 8, 16)  # the first warms up
    items = choose_items(data, 1024 if on_gpu else sum(batches) // 8)
    ours, rate = pipeline_captions(items, [f"unit_objects={len(items) // 4}"] if on_gpu else [])

    torch.manual_seed(0)
    generate, theirs, rates = Generate(), [], {}
    for size in batches:
        captions, seconds = timed(partial(generate, items[len(theirs) : len(theirs) + size]))
        theirs += captions
        rates[size] = size / seconds
    best = max(rates, key=rates.__getitem__)
    yield Result("Captioning", rate, "objects/s", f"`generate`, best at batch {best}", rates[best])

    judge = Judge(items[: len(theirs)])
    own, other = judge.scores(ours[: len(theirs)]), judge.scores(theirs)
    error = (own - other).std(ddof=1) / len(own) ** 0.5
    name = f"Own-crop accuracy, {len(own)} objects (standard error of the difference {error:.3f})"
    yield Result(name, own.mean(), "", "`generate`", other.mean())
    yield Result("Objects with all 16 captions", 100 * sum(len(each) == 16 for each in ours) / len(ours), "%")
