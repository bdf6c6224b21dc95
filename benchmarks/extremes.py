"""The slow commands as whole processes, on inputs that nothing was tuned to."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.ceiling import ceiling
from benchmarks.commands import measure, time_commands, write_boxes
from benchmarks.measure import Result
from ovd_corpus.hardware import default_device
from ovd_pipeline.captioning.loading import wants_int8
from ovd_pipeline.captioning.settings import CaptionSettings


def run(data: Path) -> Iterator[Result]:
    pictures = (data / "coco" / "val2017").resolve()
    paths = sorted(pictures.glob("*.jpg"))[:300]
    images = f"--images {shlex.quote(str(pictures))}"
    with TemporaryDirectory() as name:
        folder = Path(name)
        for count, each in ((100, 1), (1, 200)):
            write_boxes(folder / "boxes.json", paths[:count], each, 50)
            command = f"ovd-pipeline captions boxes.json {images} --out captions-{each}"
            seconds, gigabytes = measure(shlex.split(command), folder)
            title = f"`captions`, {count * each} random boxes with odd names, {each} to an image"
            rate = Result(title, count * each / seconds, f"objects/s, {gigabytes:.2f} GB")
            yield rate.beside("the ceiling", ceiling(wants_int8(CaptionSettings(), default_device())))
        write_boxes(folder / "names.json", paths, 270, 80_000)
        (folder / "data").symlink_to(data.resolve())
        distil = "ovd-pipeline train-captioner --captions-from captions-1 --limit 50 "
        distil += "--set image_encoder=RN50 --set language_model=distilbert/distilgpt2 "
        distil += "--set epochs=1 --set warmup_epochs=0.1 --set batch=32"
        rows = [
            ("`train-captioner` on 800 captions", distil, "import"),
            ("`shards`, 80,000 classes", f"ovd-pipeline shards names.json {images} --out names", "import"),
            ("`report` on those", "ovd-pipeline report names", "json names.json"),
        ]
        yield from time_commands(rows, folder)
