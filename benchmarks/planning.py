"""Reading and planning a file the size of Visual Genome, in a process of its own."""

import json
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.measure import Result
from ovd_manifests.store import Store
from ovd_pipeline.datasets.plan import make_plan
from ovd_pipeline.datasets.spec import load_dataset
from ovd_pipeline.jobs.shards.stored_plan import write_images

IMAGES = 108_000
OBJECTS_PER_IMAGE = 23.2
NAMES = 80_000


def write_visual_genome(data: Path, images: int, picture: bytes = b"never opened", side: int = 600) -> None:
    """Random boxes with Zipf-distributed names, in the layout and spelling of version 1.4."""
    generator = np.random.default_rng(0)
    folder = data / "vg" / "VG_100K"
    folder.mkdir(parents=True)
    letters = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(NAMES)]
    names = [f"{letters[number % 300]} {word}" if number % 3 else word for number, word in enumerate(letters)]
    cumulative = np.cumsum(1 / np.arange(1, NAMES + 1))
    first = 0
    records = []
    for image in range(images):
        (folder / f"{image}.jpg").write_bytes(picture)
        count = generator.poisson(OBJECTS_PER_IMAGE)
        boxes = generator.integers(1, side // 2, (count, 4)).tolist()
        chosen = np.searchsorted(cumulative, generator.random(count) * cumulative[-1])
        objects = [
            {
                "synsets": ["thing.n.01"],
                "object_id": first + at,
                "merged_object_ids": [],
                "names": [names[name]],
            }
            | dict(zip("xywh", box, strict=True))
            for at, (name, box) in enumerate(zip(chosen, boxes, strict=True))
        ]
        first += count
        records.append(msgspec.Raw(msgspec.json.encode({"image_id": image, "objects": objects})))
    (data / "vg" / "objects.json").write_bytes(msgspec.json.encode(records))
    listed = [
        {"image_id": n, "width": side, "height": side, "coco_id": n if n % 2 else None} for n in range(images)
    ]
    (data / "vg" / "image_data.json").write_text(json.dumps(listed))
    categories = [{"id": n, "name": names[n * 50 + 500], "frequency": "rf"[n >= 337]} for n in range(1203)]
    validation = {"images": [{"id": n} for n in range(0, images, 7)], "categories": categories}
    (data / "lvis").mkdir()
    (data / "lvis" / "lvis_v1_val.json").write_text(json.dumps(validation))


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def plan(data: str) -> tuple[int, float, float]:
    start = time.perf_counter()
    made = make_plan(load_dataset("vg_dedup", data).spec, with_captions=True)
    made.fingerprints()
    write_images(made, Store(data), "plan.parquet")
    return made.input_objects, time.perf_counter() - start, peak_gigabytes()


def run(data: Path) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        write_visual_genome(Path(folder), IMAGES)
        objects, seconds, gigabytes = pool.submit(plan, folder).result()
    yield Result(f"Reading and planning `vg_dedup`, {IMAGES:,} images and {objects:,} objects", seconds, "s")
    yield Result("Its peak memory", gigabytes, "GB")
