"""`ovd-pipeline captions` on real crops, beside transformers and llama.cpp with the same weights."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq
import torch

from benchmarks import llama_cpp
from benchmarks.ceiling import ceiling
from benchmarks.commands import measure
from benchmarks.generate import COMPILED, STATIC, Generate
from benchmarks.measure import Result, timed
from benchmarks.own_crop import GROUP, Item, Judge, choose_items, write_items
from ovd_corpus.hardware import choose_dtype, default_device
from ovd_pipeline.captioning.loading import wants_int8
from ovd_pipeline.captioning.settings import CaptionSettings

# The command's objects, and the batches of `generate`, whose first warms it up.
SIZES = {"cpu": (480, (1, 3, 4, 8, 16)), "cuda": (100_000, (8, 8, 16, 32, 64, 128))}


def whole_command(items: list[Item], *options: str) -> tuple[list[list[str]], Result]:
    """The items' captions, and the rate from the start of a cold process to its end."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        source = [str(write_items(items, folder)), "--images", str(items[0].path.parent.resolve())]
        seconds, gigabytes = measure(["ovd-pipeline", "captions", *source, "--out", "out", *options], folder)
        title = " ".join([f"`captions`, {len(items):,} objects", *options[1:]])
        rate = Result(title, len(items) / seconds, f"objects/s, {gigabytes:.2f} GB")
        return pq.read_table(folder / "out/captions")["captions"].to_pylist(), rate


def run(data: Path) -> Iterator[Result]:
    device = default_device()
    (objects, batches), before = SIZES[device.type], ceiling()
    items = choose_items(data, objects // GROUP)
    ours, rate = whole_command(items)
    yield rate.beside("the matrix-product ceiling", max(before, ceiling()))

    torch.manual_seed(0)
    generate, theirs, rates = Generate(), [], {}
    for size in batches:
        captions, seconds = timed(partial(generate, items[len(theirs) : len(theirs) + size]))
        theirs += captions
        rates[size] = size / seconds
    best = max(rates, key=rates.__getitem__)
    plain = f"`generate`, batch {best}", rates[best]
    yield rate.beside(*plain)
    if wants_int8(CaptionSettings(), device):
        precision = str(choose_dtype(device)).removeprefix("torch.")
        yield whole_command(items[: objects // 3], "--set", f"precision={precision}")[1].beside(*plain)
    for name, options, runs in (("static cache", STATIC, 1), ("static cache, compiled", COMPILED, 3)):
        seconds = min(timed(partial(generate, items[:best], **options))[1] for _ in range(runs))
        yield rate.beside(f"`generate`, {name}", best / seconds)
    for kind in ("Q8_0", "F32") if shutil.which(llama_cpp.SERVER) else ():
        with llama_cpp.served(generate.plain, generate.rules.barred, kind) as caption:
            yield rate.beside(f"llama.cpp, {kind}", 2 / timed(partial(caption, items[:2]))[1])

    judge = Judge(items[: len(theirs)])
    own, other = judge.scores(ours[: len(theirs)]), judge.scores(theirs)
    error = (own - other).std(ddof=1) / len(own) ** 0.5
    name = f"Own-crop accuracy, {len(own)} objects (standard error of the difference {error:.3f})"
    yield Result(name, own.mean(), "", "`generate`", other.mean())
    yield Result("Objects with all 16 captions", 100 * sum(len(each) == 16 for each in ours) / len(ours), "%")
