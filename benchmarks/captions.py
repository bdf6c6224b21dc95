"""Captioning real crops, beside transformers and llama.cpp with the same weights and sampling."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import pyarrow.parquet as pq
import torch

from benchmarks import llama_cpp
from benchmarks.measure import Result, timed
from benchmarks.own_crop import Item, Judge, choose_items
from ovd_corpus.hardware import choose_dtype, default_device
from ovd_manifests.store import Store
from ovd_pipeline.captioning.files import captioner_folder
from ovd_pipeline.captioning.loading import wants_int8
from ovd_pipeline.captioning.phrases import answer_opening
from ovd_pipeline.captioning.pretrained import Pretrained, load_model
from ovd_pipeline.captioning.vocabulary import Vocabulary
from ovd_pipeline.datasets.spec import Spec, load_dataset
from ovd_pipeline.job import run_job
from ovd_pipeline.runner import Runner
from ovd_pipeline.settings import CaptionSettings
from ovd_pipeline.task import Task

OBJECT_FLOP = 300e9  # the vision tower 215, the prompt 18, and 16 captions of 16 tokens 69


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


def pipeline_captions(
    items: list[Item], overrides: Sequence[str], runner: RateRunner
) -> tuple[list[list[str]], float]:
    """The items' captions and the objects/s, from the job that `ovd-pipeline captions` runs."""
    with tempfile.TemporaryDirectory() as folder:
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

    def __call__(self, items: list[Item], **options: object) -> list[list[str]]:
        settings, plain, count = self.settings, self.plain, self.settings.captions_per_object
        inputs = plain.processor(
            text=[plain.template + answer_opening(item.name) for item in items],
            images=[[item.crop()] for item in items],
            padding=True,
            return_tensors="pt",
        ).to(plain.model.device, plain.model.dtype)
        tokens = plain.model.generate(
            **inputs,
            **options,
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


@cache
def ceiling() -> float:
    """Objects/s if captioning were nothing but large matrix products, in the hardware's best float type."""
    device = default_device()
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=choose_dtype(device))
    return 2 * side**3 / min(timed(lambda: matrix @ matrix.T)[1] for _ in range(20)) / OBJECT_FLOP


def run(data: Path) -> Iterator[Result]:
    on_gpu, precision = torch.cuda.is_available(), str(choose_dtype(default_device())).removeprefix("torch.")
    batches = (8, 8, 16, 32, 64, 128) if on_gpu else (1, 3, 4, 8, 16)  # the first warms up
    items = choose_items(data, 1024 if on_gpu else 8)
    units = [f"unit_objects={len(items) // 4}"] if on_gpu else []
    with RateRunner() as runner:  # a process can start Ray only once, since Ray keeps its first token
        ours, rate = pipeline_captions(items, units, runner)
        alike = rate
        if wants_int8(CaptionSettings(), default_device()):
            alike = pipeline_captions(items[:32], [f"precision={precision}"], runner)[1]

    torch.manual_seed(0)
    generate, theirs, rates = Generate(), [], {}
    for size in batches:
        captions, seconds = timed(partial(generate, items[len(theirs) : len(theirs) + size]))
        theirs += captions
        rates[size] = size / seconds
    best = max(rates, key=rates.__getitem__)
    yield Result(f"Captioning in {precision}", alike, "objects/s", f"`generate`, batch {best}", rates[best])
    others = {f"`generate`, batch {best}": rates[best], "the matrix-product ceiling": ceiling()}
    yield from (Result("Captioning by default", rate, "objects/s", *other) for other in others.items())
    static = partial(generate, items[:best], cache_implementation="static")
    fastest = best / min(timed(static)[1] for _ in range(1 + on_gpu))
    yield Result("Captioning by default", rate, "objects/s", "`generate`, static cache", fastest)
    for kind in ("Q8_0", "F32") if shutil.which(llama_cpp.SERVER) else ():
        with llama_cpp.served(generate.plain, generate.vocabulary.barred, kind) as caption:
            other = 2 / timed(partial(caption, items[:2]))[1]
        yield Result("Captioning by default", rate, "objects/s", f"llama.cpp, {kind}", other)

    judge = Judge(items[: len(theirs)])
    own, other = judge.scores(ours[: len(theirs)]), judge.scores(theirs)
    error = (own - other).std(ddof=1) / len(own) ** 0.5
    name = f"Own-crop accuracy, {len(own)} objects (standard error of the difference {error:.3f})"
    yield Result(name, own.mean(), "", "`generate`", other.mean())
    yield Result("Objects with all 16 captions", 100 * sum(len(each) == 16 for each in ours) / len(ours), "%")
