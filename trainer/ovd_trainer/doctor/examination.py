"""Training steps of Deformable DETR with random weights on random pictures, with every fast path proved."""

import gc
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from ovd_corpus.fast_paths import FastPaths, median_seconds
from ovd_corpus.int8 import prove_int8
from ovd_manifests.errors import UserError
from ovd_trainer.data.batches import Batch, pad_images
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.distributed import Ranks
from ovd_trainer.doctor.baseline import transformers_step
from ovd_trainer.models import build_model
from ovd_trainer.models.base import mixed_precision
from ovd_trainer.models.deformable_detr.sampling import prove_form, sample_sparse
from ovd_trainer.recipe import DetrSettings, Recipe, resolve_recipe
from ovd_trainer.training.optimizer import Optimizer
from ovd_trainer.training.step import prepare

OBJECTS = 12  # in an image, as in LVIS
TEXTS = 968  # the labels of 64 such images, and the memory bank's
TEXT_WIDTH = 768


class Trial(NamedTuple):
    height: int
    width: int
    warm_steps: int
    timed_steps: int
    settings: list[str]


ON_A_GPU = Trial(800, 1088, 3, 10, [])
ON_A_PROCESSOR = Trial(128, 160, 1, 1, ["run.micro_batch=1", "model={encoder_layers: 1, decoder_layers: 2}"])


def examine(overrides: list[str], device: torch.device) -> FastPaths:
    trial = ON_A_GPU if device.type == "cuda" else ON_A_PROCESSOR
    recipe = resolve_recipe({}, [*trial.settings, *overrides], "the doctor's recipe")
    if not isinstance(recipe.model, DetrSettings):
        raise UserError("the doctor trains Deformable DETR; `train --dry-run` tries any other detector")
    batch, vocabulary = random_batch(recipe.run.micro_batch, trial.height, trial.width)
    paths = FastPaths(timed=True)
    if device.type == "cpu":
        prove_form(paths, "sparse sampling", sample_sparse, device, heads=8, channels=32, points=4)
        prove_int8(paths)
    ours = _rate(training_step(recipe, batch, vocabulary, device, paths), trial, batch, device)
    print(f"\nFast paths, each against its plain form\n{paths.table()}")
    layers = f"{recipe.model.encoder_layers} + {recipe.model.decoder_layers} layers"
    pixels = f"{len(batch.counts)} x {trial.height} x {trial.width} pixels"
    print(f"\nA training step of Deformable DETR with {layers}, on {pixels}")
    print(f"  ovdkit        {ours}")
    try:
        theirs = _rate(transformers_step(recipe, batch, device), trial, batch, device)
        print(f"  transformers  {theirs}\n  ratio         {ours.images / theirs.images:.2f}")
    except torch.OutOfMemoryError:
        print("  transformers  ran out of memory")
    return paths


def random_batch(images: int, height: int, width: int) -> tuple[Batch, Vocabulary]:
    torch.manual_seed(0)
    pictures = np.random.default_rng(0).integers(0, 256, (images, height, width, 3), np.uint8)
    starts, sides = (0.05 + 0.45 * torch.rand(2, images, OBJECTS, 2)) * torch.tensor([width, height])
    boxes = torch.cat([starts, starts + sides], dim=-1)
    targets = torch.randint(TEXTS, (images, OBJECTS))
    vocabulary = Vocabulary(
        embeddings=F.normalize(torch.randn(TEXTS, TEXT_WIDTH)).half(),
        classes=torch.arange(TEXTS),
        active=torch.ones(images, TEXTS, dtype=torch.bool),
        targets=targets,
        spared=F.one_hot(targets, TEXTS).bool(),
        step_objects=images * OBJECTS,
        step_images=images,
    )
    return Batch(pad_images(list(pictures)), boxes, [OBJECTS] * images, [], [], [], 0), vocabulary


def training_step(
    recipe: Recipe, batch: Batch, vocabulary: Vocabulary, device: torch.device, paths: FastPaths
) -> Callable[[], None]:
    model = build_model(recipe, TEXT_WIDTH).to(device)
    model.fast_paths = paths
    module = prepare(model, recipe.run, Ranks(device))
    optimizer = Optimizer(model, recipe.optimizer)

    def step() -> None:
        with mixed_precision(device, recipe.run):
            losses = module(batch.to(device), vocabulary.to(device))
        total = torch.stack(list(losses.values())).sum()
        total.backward()
        optimizer.clip()
        if not math.isfinite(total.item()):
            raise UserError(f"the loss is {total.item()}: try again with --set run.precision=float32")
        optimizer.step(recipe.optimizer.lr)

    return step


class _Rate(NamedTuple):
    images: float  # in a second
    gpu_bytes: int

    def __str__(self) -> str:
        memory = f", {self.gpu_bytes / 2**30:.1f} GiB of GPU memory" if self.gpu_bytes else ""
        return f"{self.images:.3g} images/s{memory}"


def _rate(step: Callable[[], None], trial: Trial, batch: Batch, device: torch.device) -> _Rate:
    gc.collect()  # the last model, which would count towards this one's memory
    median_seconds(step, trial.warm_steps)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds(step, trial.timed_steps)
    return _Rate(
        len(batch.counts) / seconds, torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
    )
