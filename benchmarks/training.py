"""The loader's rate, and a training step against transformers' Deformable DETR."""

import gc
import io
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import skimage.data
import torch
from PIL import Image

from benchmarks.measure import Result, timed
from ovd_corpus.hardware import default_device
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.store import Store
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.distributed import Ranks
from ovd_trainer.doctor.baseline import transformers_step
from ovd_trainer.recipe import Recipe, load_recipe
from ovd_trainer.training.state import open_state
from ovd_trainer.training.step import StepData, accumulate, exchange, prepare
from tests.trainer.samples import NAMES, open_loader, write_shards

IMAGES = 512
OBJECTS = 12  # in an image, as in LVIS
CAPTIONS = 16
TEXT_WIDTH = 768
PAPER = ["text_encoder=null", "labels.require_captions=false", "model.backbone.pretrained=false"]
# Images in a step, their short side, and steps to discard and to time. The recipe's median side is 640.
STEPS = {"cpu": (1, 640, 1, 3), "cuda": (4, 800, 5, 20)}


def run(data: Path) -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        yield _loader(photograph_shards(Path(folder, "loader"), photographs(data), IMAGES))
        yield from _step(
            photograph_shards(Path(folder, "step"), photographs(None), 64), Store(Path(folder, "run"))
        )


def photographs(data: Path | None) -> list[bytes]:
    """COCO's if they are there; otherwise scikit-image's, at COCO's usual size."""
    if data and (paths := sorted(islice((data / "coco/train2017").glob("*.jpg"), IMAGES))):
        return [path.read_bytes() for path in paths]
    buffers = [io.BytesIO() for _ in range(3)]
    for name, buffer in zip(("astronaut", "coffee", "chelsea"), buffers, strict=True):
        Image.fromarray(getattr(skimage.data, name)()).resize((640, 480)).save(buffer, "JPEG", quality=95)
    return [buffer.getvalue() for buffer in buffers]


def photograph_shards(folder: Path, files: list[bytes], count: int, text_width: int = TEXT_WIDTH) -> ShardSet:
    rng = random.Random(0)
    pictures = list(islice(cycle(files), count))
    records = []
    for number, picture in enumerate(pictures):
        (width, height) = Image.open(io.BytesIO(picture)).size
        objects = []
        for each in range(OBJECTS):
            x, y, across, down = (rng.uniform(0.05, 0.5) * side for side in (width, height) * 2)
            captions = [f"caption {number} {each} {n}" for n in range(CAPTIONS)]
            row = each % len(NAMES)
            objects.append(
                ObjectRecord(str(each), [NAMES[row]], [row], (x, y, across, down), captions=captions)
            )
        records.append(ImageRecord(str(number), "", width, height, objects))
    return write_shards(
        folder,
        records,
        [64] * (count // 64),
        picture=lambda record: pictures[int(record.id)],
        width=text_width,
    )


def _loader(shards: ShardSet) -> Result:
    """Per second of processor time, so that reading ahead on another thread counts."""
    recipe = load_recipe("pcl_lvis_base", [*PAPER, "run.workers=0"])
    with closing(open_loader(shards, recipe)) as loader:
        start = time.process_time()
        images = sum(len(each.batch.counts) for step in islice(loader, 8) for each in step)
        return Result(
            "Loader, at the recipe's sizes", images / (time.process_time() - start), "images/s per core"
        )


def _step(shards: ShardSet, out: Store) -> Iterator[Result]:
    ranks = Ranks(default_device())
    images, side, *repeats = STEPS[ranks.device.type]
    sizes = [f"batch={images}", f"augment={{short_sides: [{side}], crop: 0}}", "run.workers=0"]
    recipe = load_recipe("pcl_lvis_base", PAPER + sizes)
    with closing(open_loader(shards, recipe)) as loader:
        data = exchange(lambda: next(loader), bool, ranks)
    batch = data.own[0].batch
    seconds, memory = _measure(_our_step(recipe, shards, out, data, ranks), ranks.device, *repeats)
    theirs = transformers_step(recipe, batch, ranks.device)
    their_seconds, their_memory = _measure(theirs, ranks.device, *repeats)
    name = "Deformable DETR, Swin-T, {} x {} x {}".format(*batch.images.pixels.shape[:3])
    baseline = "transformers"
    kind = "peak memory" if ranks.device.type == "cuda" else "stored for backward"
    yield Result(f"{name}: training step", images / seconds, "images/s", baseline, images / their_seconds)
    yield Result(f"{name}: {kind}", memory / 2**30, "GiB", baseline, their_memory / 2**30)


def _our_step(
    recipe: Recipe, shards: ShardSet, out: Store, data: StepData, ranks: Ranks
) -> Callable[[], None]:
    state = open_state(recipe, shards, out, None, ranks)
    module = prepare(state.model, recipe.run, ranks)
    # In a real step an image meets the labels of 64 images and the bank's. Here the bank holds them all.
    samples = shards.read(0, shards.images)
    rng = random.Random(0)
    labels = [state.labeller.draw(sample, range(OBJECTS), rng) for sample in samples]
    state.negatives.bank = labels[0].join(labels)

    def step() -> None:
        accumulate(state, module, data, ranks)
        state.optimizer.clip().item()
        state.optimizer.step(recipe.optimizer.lr)

    return step


def _measure(step: Callable[[], None], device: torch.device, discard: int, repeats: int) -> tuple[float, int]:
    """The median seconds of a step, and its bytes of memory."""
    stored: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        stored[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    gc.collect()
    for _ in range(discard):
        if device.type == "cuda":
            timed(step)
            torch.cuda.reset_peak_memory_stats()
        else:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                step()
    seconds = statistics.median(timed(step)[1] for _ in range(repeats))
    return seconds, torch.cuda.max_memory_allocated() if device.type == "cuda" else sum(stored.values())
