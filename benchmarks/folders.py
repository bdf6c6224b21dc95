"""`detect` on a large folder: its rate beside the model's own, and its memory as the folder grows.

python -m benchmarks.folders rate|memory MODEL PHOTOGRAPHS [--set KEY=VALUE]
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer

from ovd_manifests.cli import Overrides

app = typer.Typer()
BASELINE_IMAGES = 40  # before the folder, and again after it


@contextmanager
def linked_folder(photographs: Path, count: int) -> Iterator[Path]:
    """It holds `images`, with that many links to the photographs."""
    with TemporaryDirectory() as name:
        Path(name, "images").mkdir()
        for number, path in enumerate(islice(cycle(sorted(photographs.resolve().glob("*.jpg"))), count)):
            Path(name, "images", f"{number:06d}.jpg").symlink_to(path)
        yield Path(name)


def seconds(work: Callable[[], None]) -> np.ndarray:
    """On the clock, and of processor time in all threads, which other programs hardly change."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - start


@app.command()
def rate(model: str, photographs: Path, images: int = 1000, overrides: Overrides = None) -> None:
    """The model is loaded already. Its own rate is on full batches that are decoded and resized already."""
    from ovd_manifests.store import Store
    from ovd_trainer import Detector
    from ovd_trainer.data.batches import pad_images
    from ovd_trainer.data.views import plain_view
    from ovd_trainer.inference.bulk.job import Job
    from ovd_trainer.inference.bulk.names import Format
    from ovd_trainer.inference.bulk.output import Output
    from ovd_trainer.inference.bulk.sources import list_sources
    from ovd_trainer.inference.finding import find
    from ovd_trainer.inference.pictures import open_picture

    detector = Detector(model, overrides)
    search = detector.search()
    test = search.recipe.test
    batch = search.recipe.run.micro_batch
    paths = sorted(photographs.glob("*.jpg"))[:images]
    batches = []
    for picture in map(open_picture, paths[:: 1 + len(paths) * batch // BASELINE_IMAGES]):
        pixels = plain_view(*picture.size, test.short_side, test.max_side).render(picture)
        batches.append((pad_images([pixels] * batch), [picture.size] * batch))

    def model_alone() -> None:
        for pixels, sizes in batches:
            find(search.model, pixels, sizes, search.texts, search.recipe)

    with linked_folder(photographs, images) as folder:

        def whole_folder() -> None:
            sources = list_sources([str(folder / "images")]).sources
            Job(detector, search, sources, Output(Store(folder / "out"), sources, Format.JSON, True)).run()

        find(search.model, *batches[0], search.texts, search.recipe)
        before, whole, after = map(seconds, (model_alone, whole_folder, model_alone))
    own = 2 * len(batches) * batch / (before + after)
    for kind, ours, its in zip(("clock", "processor"), images / whole, own, strict=True):
        print(f"{kind}: {ours:.2f} images/s, {ours / its:.1%} of the model's own {its:.2f}")


@app.command()
def memory(model: str, photographs: Path, images: int = 1000, overrides: Overrides = None) -> None:
    """The peak resident memory of the whole command, on that many images and on ten times as many."""
    options = [part for each in overrides or () for part in ("--set", each)]
    for count in (images, 10 * images):
        with linked_folder(photographs, count) as folder:
            command = [sys.executable, "-m", "ovd_trainer", "detect", model, folder / "images", *options]
            process = subprocess.Popen([*command, "--out", folder / "out"], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise typer.Exit(1)
        print(f"{count:,} images: {usage.ru_maxrss / 1024:.0f} MB", flush=True)


if __name__ == "__main__":
    app()
