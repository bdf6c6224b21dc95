"""Every command and the Python interface as a whole, cold process, on the demo and on awkward large inputs.

Each stands beside a floor: a process that does only the part that no implementation could leave out.
"""

import json
import random
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from PIL import Image

from benchmarks.measure import Result

BIN = Path(sys.executable).parent
MODELS = "import torch, open_clip"
CHECKSUMS = (
    "import hashlib, pathlib; [hashlib.sha256(f.read_bytes()) for f in pathlib.Path('{}').rglob('*.*')]"
)
TOWER = """
import torch, open_clip
from ovd_corpus.hardware import choose_dtype, default_device
place = dict(device=default_device(), dtype=choose_dtype(default_device()), memory_format=torch.channels_last)
tower = open_clip.modified_resnet.ModifiedResNet((3, 4, 6, 3), 1024, 32).to(**place).eval()
torch.set_grad_enabled(False)
tower.attnpool = torch.nn.Identity()
for _ in range({}):
    tower(torch.randn(1, 3, 416, 576).to(**place)).sum().item()
"""
FLOORS = {
    "start": ("starting Python", "pass"),
    "tables": ("importing pyarrow and Pillow", "import pyarrow.parquet, PIL.Image"),
    "import": ("importing torch and open_clip", MODELS),
    "tower": ("open_clip's RN50 on as many images", TOWER),
    "json": ("`json.load`", "import json; json.load(open('{}', 'rb'))"),
    "checksums": ("SHA-256 of the files", CHECKSUMS),
}
DETECT = "from ovd_trainer import Detector; Detector('train').detect('photo.jpg', ['cup', 'cat'])"
SMALL = [
    ("`--help`", "ovd-pipeline --help", "start"),
    ("`fetch`, cached", "ovd-pipeline fetch demo", "tables"),
    ("`inspect`", "ovd-pipeline inspect demo --out inspect", "tables"),
    ("`captions`", "ovd-pipeline captions demo --out demo", "import"),
    ("`captions`, finished already", "ovd-pipeline captions demo --out demo", "tables"),
    ("`shards`", "ovd-pipeline shards demo --out plain", "import"),
    ("`verify`", "ovd-pipeline verify demo", "tables"),
    ("`report`", "ovd-pipeline report demo", "tables"),
    (
        "`train frozen_clip`, 10 steps",
        "ovd-trainer train frozen_clip --shards demo --out train --set steps=10",
        "tower 20",
    ),
    ("`evaluate`", "ovd-trainer evaluate train --shards demo", "tower 5"),
    ("`objectness`", "ovd-trainer objectness train --shards demo", "tower 5"),
    ("`detect`, one image", "ovd-trainer detect train photo.jpg --query cup cat", "tower 1"),
    ("`Detector`, one image", f'python -c "{DETECT}"', "tower 1"),
]


def measure(command: Sequence[str], folder: Path) -> tuple[float, float]:
    """Seconds, and the peak gigabytes of the process and all its descendants, less shared libraries."""
    start = time.perf_counter()
    peak = 0
    with (folder / "log").open("w") as log:
        process = psutil.Popen([BIN / command[0], *command[1:]], cwd=folder, stdout=log, stderr=log)
    while process.poll() is None:
        with suppress(psutil.Error):
            members = [each.memory_info() for each in (process, *process.children(recursive=True))]
            peak = max(peak, sum(each.rss - each.shared for each in members))
            process.wait(min(0.5, (time.perf_counter() - start) / 4))
    if process.returncode:
        raise subprocess.SubprocessError(f"{shlex.join(command)}: {(folder / 'log').read_text()[-2000:]}")
    return time.perf_counter() - start, peak / 2**30


def time_commands(rows: Sequence[tuple[str, str, str]], folder: Path) -> Iterator[Result]:
    floors: dict[str, float] = {}
    for name, command, floor in rows:
        (seconds, gigabytes) = measure(shlex.split(command), folder)
        (kind, *arguments) = floor.split()
        label, code = FLOORS[kind]
        if floor not in floors:
            floors[floor] = measure(["python", "-c", code.format(*arguments)], folder)[0]
        yield Result(name, seconds, f"s, {gigabytes:.2f} GB", label, floors[floor])


def write_boxes(path: Path, pictures: list[Path], objects: int, classes: int) -> None:
    """Boxes from 8 pixels to half the image, with names of one to six words in several scripts."""
    rng = random.Random(0)
    words = [
        "rusty",
        "valve",
        "crème",
        "brûlée",
        "Straßenbahn",
        "信号機",
        "велосипед",
        "forklift",
        "hose",
        "tarp",
    ]
    names = [
        f"{' '.join(rng.choices(words, k=rng.choice([1, 1, 1, 2, 2, 5])))} {row}" for row in range(classes)
    ]
    rows = cycle(range(classes))
    images = []
    annotations = []
    for number, picture in enumerate(pictures):
        width, height = Image.open(picture).size
        images.append({"id": number, "file_name": picture.name, "width": width, "height": height})
        for _ in range(objects):
            corner = [rng.uniform(0, side / 2) for side in (width, height)]
            box = corner + [8 * (side / 16) ** rng.random() for side in (width, height)]
            annotations.append(
                {"id": len(annotations), "image_id": number, "category_id": next(rows), "bbox": box}
            )
    categories = [{"id": row, "name": name} for row, name in enumerate(names)]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def run(data: Path) -> Iterator[Result]:
    pictures = (data / "coco" / "val2017").resolve()
    paths = sorted(pictures.glob("*.jpg"))[:300]
    images = f"--images {shlex.quote(str(pictures))}"
    many = shlex.join(map(str, paths[:30]))
    large = [
        (
            "`inspect`, 60,000 objects",
            f"ovd-pipeline inspect dense.json {images} --out seen",
            "json dense.json",
        ),
        (
            "`shards`, 60,000 objects, 1,203 classes",
            f"ovd-pipeline shards dense.json {images} --out dense",
            "import",
        ),
        ("`verify` of those", "ovd-pipeline verify dense", "checksums dense"),
        ("`report` on those", "ovd-pipeline report dense", "json dense.json"),
        (
            "`train frozen_clip` on those, 10 steps",
            "ovd-trainer train frozen_clip --shards dense --set steps=10",
            "tower 20",
        ),
        (
            "`evaluate` on those: 300 images, 1,203 queries",
            "ovd-trainer evaluate train --shards dense",
            "tower 300",
        ),
        ("`detect`, 30 images", f"ovd-trainer detect train {many} --query cup cat 信号機", "tower 30"),
    ]
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "photo.jpg").symlink_to(paths[0])
        write_boxes(folder / "dense.json", paths, 200, 1203)
        yield from time_commands([(f"Demo: {name}", *rest) for name, *rest in SMALL] + large, folder)
