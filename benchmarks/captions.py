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
    objects, batches = SIZES[device.type]
    in_int8 = wants_int8(CaptionSettings(), device)
    items = choose_items(data, objects // GROUP)
    ours, rate = whole_command(items)
    yield rate.beside("the matrix-product ceiling in its arithmetic", ceiling(in_int8))

    torch.manual_seed(0)
    generate = Generate()
    theirs = []
    rates = {}
    for size in batches:
        captions, seconds = timed(partial(generate, items[len(theirs) : len(theirs) + size]))
        theirs += captions
        rates[size] = size / seconds
    best = max(rates, key=rates.__getitem__)
    plain = f"`generate`, batch {best}", rates[best]
    yield rate.beside(*plain)
    _, alone = whole_command(items, "--set", "captions_per_object=0")
    yield alone.beside("with captions too", rate.value)
    if in_int8:
        precision = str(choose_dtype(device)).removeprefix("torch.")
        _, like_for_like = whole_command(items[: objects // 3], "--set", f"precision={precision}")
        yield like_for_like.beside(*plain)
        yield like_for_like.beside(f"the ceiling in {precision}", ceiling())
    for name, options, runs in (("static cache", STATIC, 1), ("static cache, compiled", COMPILED, 3)):
        seconds = min(timed(partial(generate, items[:best], **options))[1] for _ in range(runs))
        yield rate.beside(f"`generate`, {name}", best / seconds)
    for kind in ("Q8_0", "F32") if shutil.which(llama_cpp.SERVER) else ():
        with llama_cpp.served(generate.plain, generate.rules.barred, kind) as caption:
            yield rate.beside(f"llama.cpp, {kind}", 2 / timed(partial(caption, items[:2]))[1])

    judge = Judge(items[: len(theirs)])
    own = judge.scores(ours[: len(theirs)])
    other = judge.scores(theirs)
    error = (own - other).std(ddof=1) / len(own) ** 0.5
    name = f"Own-crop accuracy, {len(own)} objects (standard error of the difference {error:.3f})"
    yield Result(name, own.mean(), "", "`generate`", other.mean())
    yield Result("Objects with all 16 captions", 100 * sum(len(each) == 16 for each in ours) / len(ours), "%")
