"""Small datasets on disk, and a runner that needs no Ray."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from ovd_manifests.store import Store
from ovd_pipeline.datasets.loading import Loader
from ovd_pipeline.datasets.plan import make_plan
from ovd_pipeline.datasets.spec import load_dataset
from ovd_pipeline.engine.task import Hardware
from ovd_pipeline.engine.worker import Worker
from ovd_pipeline.jobs.shards.job import run_job


class InlineRunner:
    """Runs units in this process, and remembers which."""

    hardware = Hardware(gpus=0, threads=1, workers=2)

    def __init__(self):
        self.ran = []

    def run(self, task, units):
        worker = Worker()
        if units:
            worker.load(task, self.hardware)
        for unit in units:
            worker.work(unit)
            self.ran.append((task.name, unit))


def picture(seed=0, size=(64, 48)):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def image_bytes(image, kind="JPEG", orientation=None):
    buffer, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif[274] = orientation
    image.save(buffer, kind, exif=exif)
    return buffer.getvalue()


def write(path, content):
    """Bytes or text as they are; anything else as JSON."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, bytes):
        content = (content if isinstance(content, str) else json.dumps(content)).encode()
    path.write_bytes(content)
    return path


def coco(images=3, objects=2, names=("cup", "traffic_light", "apple")):
    return {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 64, "height": 48} for n in range(images)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
        "annotations": [
            {
                "id": n,
                "image_id": n // objects,
                "category_id": n % len(names),
                "bbox": [4 + n % objects * 7 % 30, 6, 20, 24 + n % 5],
            }
            for n in range(images * objects)
        ],
    }


def write_coco(folder, content=None, name="annotations.json"):
    content = content or coco()
    for seed, image in enumerate(content["images"]):
        write(folder / image["file_name"], image_bytes(picture(seed)))
    return write(folder / name, content)


def spec_of(dataset, *overrides, data="data", **options):
    return load_dataset(str(dataset), str(data), overrides, options).spec


def read(dataset, *overrides, with_captions=True, **options):
    """The kept records and the skips, as the stages would see them."""
    spec = spec_of(dataset, *overrides, **options)
    plan = make_plan(spec, with_captions)
    loader = Loader(spec, with_captions, plan.survey.framing)
    loaded = [loader.load(plan.image(number)) for number in range(len(plan.files))]
    records = [each.record for each in loaded if each.pixels is not None]
    skips = plan.skips + [skip for each in loaded for skip in each.skips]
    kept = sum(len(record.objects) for record in records)
    assert kept + sum(skip.object_id is not None for skip in skips) == plan.input_objects
    assert len(records) + sum(skip.object_id is None for skip in skips) == plan.input_images
    return records, skips


def boxes(records):
    return [(item.names[0], tuple(item.bbox)) for record in records for item in record.objects]


def reasons(skips):
    return {(skip.image_id, skip.object_id): skip.reason for skip in skips}


def run(dataset, out, overrides, runner=None, with_captions=True, **options):
    return run_job(
        spec_of(dataset, *overrides), Store(out), runner or InlineRunner(), with_captions, **options
    )


def caption_rows(out):
    return pq.read_table(Path(out) / "captions").to_pylist()


def as_options(overrides):
    return [word for override in overrides for word in ("--set", override)]
