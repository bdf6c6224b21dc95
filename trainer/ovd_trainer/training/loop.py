"""The training loop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import saved_names
from ovd_trainer.data.labels import LabelSource
from ovd_trainer.data.loader import Position, load_steps
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.streams import Streams
from ovd_trainer.distributed import Ranks
from ovd_trainer.evaluation.files import validation_files
from ovd_trainer.recipe import Recipe
from ovd_trainer.training.additions import OtherInputs
from ovd_trainer.training.folder import RunFolder, check_local
from ovd_trainer.training.optimizer import learning_rate
from ovd_trainer.training.progress import Progress
from ovd_trainer.training.state import State, open_state
from ovd_trainer.training.step import StepData, accumulate, advance, exchange, prepare
from ovd_trainer.training.validation import Validator, forget_best


class TakenStep(NamedTuple):
    figures: dict[str, float]  # by the name of their curves
    waited: float  # seconds, for the data


def train(
    recipe: Recipe,
    shards: ShardSet,
    out: Store,
    ranks: Ranks,
    val_shards: ShardSet | None = None,
    init: str | None = None,
    others: OtherInputs | None = None,
) -> bool:
    """Train, or resume, in `out`. False if a signal stopped the run first."""
    check_local(out)
    recipe = recipe.sized_for(shards.images)
    with ExitStack() as held:
        folder = RunFolder(out, ranks, held)
        # A new folder is made only once the settings have passed, so that a mistake leaves nothing behind.
        is_new = not ranks.on_first(out.exists)
        if not is_new:
            if val_shards:
                validation_files(out)  # refuses a user's file in their way, before the lock is written
            folder.take()
        state = open_state(recipe, shards, out, init, ranks, others)
        state.model.keep_features()
        validator = Validator(state, folder, val_shards) if val_shards else None
        if is_new:
            folder.take(must_be_new=True)
        with closing(Progress(out, recipe, state.step, ranks.is_first)) as progress:

            def evaluate() -> None:
                if validator:
                    validator.run(progress.curves)

            with _stop_signals() as stop:
                for _ in _checkpoints(state, folder, progress, stop):
                    if not validator:
                        forget_best(folder)
                    is_due = state.step % recipe.run.evaluate_every == 0 and state.step < recipe.steps
                    if is_due and not any(ranks.gather(stop.is_set)):
                        with _stop_signals(default=True):  # everything is saved, and evaluation may take long
                            evaluate()
            if state.step < recipe.steps:
                return False
            evaluate()
    return True


def _checkpoints(
    state: State, folder: RunFolder, progress: Progress, stop: threading.Event
) -> Iterator[None]:
    """Train, pausing after each checkpoint. There is one before each evaluation."""
    recipe = state.recipe
    intervals = (recipe.run.checkpoint_every, recipe.run.evaluate_every, recipe.steps)
    module = prepare(state.model, recipe.run, folder.ranks)
    with closing(take_steps(state, module, folder.ranks, folder.out, stop.is_set)) as steps:
        for step in steps:
            progress.step(state.step, step.figures, step.waited)
            if any(state.step % every == 0 for every in intervals):
                folder.save(state)
                yield
    if state.step < recipe.steps:
        folder.save(state)


def take_steps(
    state: State, module: nn.Module, ranks: Ranks, out: Store, stopping: Callable[[], bool]
) -> Generator[TakenStep, None, None]:
    """Until the recipe's last step, or until any rank is `stopping`. It writes nothing."""
    recipe = state.recipe
    with ExitStack() as loaders:

        def reader(
            shards: ShardSet, settings: Recipe, labels: LabelSource, at: Position
        ) -> Callable[[], StepData]:
            loader = load_steps(Streams(shards, settings, labels, at.layout), at.cursors, state.step, ranks)
            loaders.enter_context(closing(loader))
            return partial(exchange, partial(next, loader), stopping, ranks)

        read_boxes = reader(state.shards, recipe, state.labeller, state.position)
        read_captions = None
        if (captions := state.additions.captions) and state.caption_position:
            read_captions = reader(captions.shards, captions.recipe, captions, state.caption_position)
        while state.step < recipe.steps:
            start = time.perf_counter()
            data = read_boxes()
            captioned = read_captions() if read_captions else None
            waited = time.perf_counter() - start
            if data.stop:
                return
            figures = _update(state, accumulate(state, module, data, ranks, captioned), out)
            advance(state, data, captioned)
            figures["data/boxes_cropped_away"] = sum(each.cropped_away for each in data.everyone)
            if recipe.has_masks:
                figures["data/boxes_without_masks"] = sum(each.without_masks for each in data.everyone)
            yield TakenStep(figures, waited)


def _update(state: State, losses: dict[str, torch.Tensor], out: Store) -> dict[str, float]:
    """Apply the gradients to the weights, and give the step's figures."""
    tensors = {f"loss/{name}": loss for name, loss in losses.items()}
    tensors["optimizer/norm"] = state.optimizer.clip()
    figures = dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True))
    is_skipped = state.optimizer.has_overflowed(figures["optimizer/norm"])
    if is_skipped:
        del figures["optimizer/norm"]
    _check_finite(figures, state.step + 1, out)
    figures["optimizer/lr"] = learning_rate(state.recipe.optimizer, state.step, state.recipe.steps)
    state.optimizer.step(figures["optimizer/lr"], is_skipped)
    if state.optimizer.scaler.is_enabled():
        figures["optimizer/skipped_share"] = float(is_skipped)
    return figures


def _check_finite(values: dict[str, float], step: int, out: Store) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            kept = [f"the last good checkpoint is {out.show(each)}" for each in saved_names(out)]
            raise UserError(
                f"{name} is {value} at step {step}, so training stopped; "
                f"{kept[-1] if kept else 'no checkpoint had been saved'}. A lower optimizer.lr may help"
            )


@contextmanager
def _stop_signals(default: bool = False) -> Iterator[threading.Event]:
    """Turn SIGTERM and Ctrl-C into a request to stop, or with `default` let them end the process again."""
    stop = threading.Event()
    in_charge = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_charge else ()
    handler = signal.SIG_DFL if default else lambda *_: stop.set()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield stop
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
