"""--dry-run: a few real steps and evaluation batches, scaled up to the whole run. Nothing is written."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from ovd_corpus.hardware import fastest_dtype
from ovd_manifests.forecast import disk_line, duration, in_bytes, peak_memory
from ovd_manifests.store import Store
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.streams import views_of_each
from ovd_trainer.distributed import Ranks
from ovd_trainer.evaluation.evaluator import Evaluator
from ovd_trainer.evaluation.files import evaluation_files
from ovd_trainer.inference.finding import find
from ovd_trainer.recipe import Recipe
from ovd_trainer.training.additions import OtherInputs
from ovd_trainer.training.folder import check_usable
from ovd_trainer.training.loop import take_steps
from ovd_trainer.training.state import State, open_state
from ovd_trainer.training.step import prepare

TRIALS = 7  # steps, or evaluation batches. Their median leaves out the first, which load and compile


class Pace(NamedTuple):
    """Seconds for each image on one rank. The two differ for a model that caches its features."""

    first_sight: float
    later: float

    def seconds(self, images: float, unseen: float) -> float:
        return unseen * self.first_sight + (images - unseen) * self.later

    def show(self, ranks: Ranks) -> str:
        first = f"{ranks.size / self.first_sight:,.2f} images/s"
        if self.later == self.first_sight:
            return first
        return f"{first} at first sight and {ranks.size / self.later:,.2f} from the feature cache"


def forecast_training(
    recipe: Recipe,
    shards: ShardSet,
    out: Store,
    ranks: Ranks,
    val_shards: ShardSet | None = None,
    init: str | None = None,
    others: OtherInputs | None = None,
) -> str:
    """For the arguments of `loop.train`."""
    check_usable(out)
    recipe = recipe.sized_for(shards.images)
    state = open_state(recipe, shards, out, init, ranks, others)
    state.model.keep_features()
    evaluator = None
    if val_shards:
        evaluation_files(out)
        evaluator = Evaluator(val_shards, state.model.text, recipe, ranks)
    done = state.step
    if done == recipe.steps:
        return f"dry run for {out.show()}: all {done:,} steps are done already"

    steps = recipe.steps - done
    visits = steps * recipe.batch / ranks.size
    pace = _training_pace(state, ranks, out)
    view_bytes = state.model.cached_view_bytes()
    room = recipe.run.cache_megabytes * 2**20 // view_bytes if view_bytes else 0
    misses = first_sights(visits, _views(recipe, shards.images), room)
    seconds = pace.seconds(visits, misses)
    cached_views = min(room, misses)
    lines = [
        f"images: {shards.images:,}, classes: {len(shards.classes):,}, on {_hardware(recipe, ranks)}",
        f"training: {pace.show(ranks)}: {duration(seconds)} for {steps:,} steps of {recipe.batch} images",
    ]
    if evaluator:
        rounds = math.ceil(recipe.steps / recipe.run.evaluate_every) - done // recipe.run.evaluate_every
        share = evaluator.shards.images / ranks.size
        kept = min(share, room - cached_views)
        cached_views += kept
        pace = _validation_pace(state, evaluator)
        validating = pace.seconds(rounds * share, rounds * share - (rounds - 1) * kept)
        seconds += validating
        lines.append(
            f"validation: {pace.show(ranks)}: {duration(validating)} "
            f"for {rounds:,} times {evaluator.shards.images:,} images"
        )
    lines += [
        f"time: {duration(seconds)}, without starting, compiling, saving and scoring",
        _memory_line(ranks, cached_views * view_bytes),
        disk_line(_checkpoint_bytes(state, recipe, with_best=bool(evaluator) and recipe.keep_best), out),
    ]
    return "\n  ".join([f"dry run for {out.show()}; nothing was written", *lines])


def _training_pace(state: State, ranks: Ranks, out: Store) -> Pace:
    if ranks.device.type == "cpu":
        _shrink_batches(state, ranks)
    module = prepare(state.model, state.recipe.run, ranks)

    def steps() -> Iterator[float]:
        return _images_in_steps(state, module, ranks, out)

    return _pace(steps, state)


def _images_in_steps(state: State, module: nn.Module, ranks: Ranks, out: Store) -> Iterator[float]:
    """The same steps at each call, since it moves only a copy's place in the data."""
    trial = copy.copy(state)
    trial.position = copy.deepcopy(state.position)
    with closing(take_steps(trial, module, ranks, out, stopping=lambda: False)) as steps:
        for _ in islice(steps, TRIALS):
            yield trial.recipe.batch / ranks.size


def _shrink_batches(state: State, ranks: Ranks) -> None:
    """A paper's whole batch takes minutes on a processor. Box and caption images stay in proportion."""
    captions = state.additions.captions
    batches = [(state.recipe.batch, state.position)]
    if captions and state.caption_position:
        batches.append((captions.recipe.batch, state.caption_position))
    turns = [batch / (position.layout.micro_batch * ranks.size) for batch, position in batches]
    if all(each.is_integer() for each in turns):
        divisor = math.gcd(*map(int, turns))
        state.recipe = replace(state.recipe, batch=state.recipe.batch // divisor)
        if captions:
            captions.recipe = replace(captions.recipe, batch=captions.recipe.batch // divisor)


def _validation_pace(state: State, evaluator: Evaluator) -> Pace:
    def batches() -> Iterator[float]:
        for batch in islice(evaluator.batches(), TRIALS):
            sizes = [(record.width, record.height) for record in batch.records]
            find(state.model, batch.images, sizes, evaluator.texts, evaluator.recipe)
            yield len(sizes)

    return _pace(batches, state)


def _pace(work: Callable[[], Iterator[float]], state: State) -> Pace:
    """`work` gives the number of images in each piece as it is done."""
    first_sight = _median_seconds(work())
    return Pace(first_sight, _median_seconds(work()) if state.model.cached_view_bytes() else first_sight)


def _median_seconds(pieces: Iterator[float]) -> float:
    seconds = []
    start = time.perf_counter()
    for images in pieces:
        seconds.append((time.perf_counter() - start) / images)
        start = time.perf_counter()
    return statistics.median(seconds or [math.ulp(1)])  # a rank may have no image to evaluate


def _views(recipe: Recipe, images: int) -> float:
    kept_views = recipe.augment.kept_views
    return images * views_of_each(images, kept_views) if kept_views else math.inf


def first_sights(visits: float, views: float, room: int) -> float:
    """How many random draws from so many views are expected to miss a cache with room for some of them."""
    if math.isinf(views):
        return visits
    different = views * -math.expm1(-visits / views)
    if different <= room:
        return different
    visits_to_fill = -views * math.log1p(-room / views)
    return room + (visits - visits_to_fill) * (1 - room / views)


def _hardware(recipe: Recipe, ranks: Ranks) -> str:
    device = ranks.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    precision = str(fastest_dtype(device, recipe.run.precision)).removeprefix("torch.")
    return f"{ranks.size} x {name} in {precision}"


def _memory_line(ranks: Ranks, cache_bytes: float) -> str:
    line = f"memory: {in_bytes(peak_memory() + cache_bytes)} for each rank"
    if ranks.device.type == "cuda":
        line += f", without its loaders, and {in_bytes(torch.cuda.max_memory_reserved())} on its GPU"
    return line


def _checkpoint_bytes(state: State, recipe: Recipe, with_best: bool) -> int:
    """At the most: the oldest checkpoint goes only once a new one is whole."""
    weights = sum(tensor.nbytes for tensor in state.model.stored_weights().values())
    optimizer = sum(tensor.nbytes for tensor in state.optimizer.tensors().values())
    return (recipe.run.keep_checkpoints + 1) * (weights + optimizer) + (weights if with_best else 0)
