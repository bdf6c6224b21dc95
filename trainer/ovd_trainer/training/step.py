"""One optimiser step's gradients, over any number of micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ovd_corpus.compiling import Compiler
from ovd_corpus.hardware import fastest_dtype
from ovd_trainer.data.batches import Batch
from ovd_trainer.data.labels import Labels
from ovd_trainer.data.loader import MicroBatch, Position
from ovd_trainer.data.streams import Cursor
from ovd_trainer.distributed import Ranks
from ovd_trainer.models.base import DetectionModel, mixed_precision
from ovd_trainer.models.parts.two_stage import TwoStageDetector
from ovd_trainer.recipe import ExecutionSettings
from ovd_trainer.seeds import stable_hash
from ovd_trainer.training.state import State


class Summary(NamedTuple):
    """What other ranks need to know about a micro-batch."""

    number: int
    labels: list[Labels]
    fingerprints: list[int]
    cropped_away: int
    without_masks: int
    cursor: Cursor


class StepData(NamedTuple):
    own: list[MicroBatch]
    everyone: list[Summary]  # in order
    stop: bool  # whether any rank has been asked to

    @property
    def targets(self) -> list[Labels]:
        return [labels for summary in self.everyone for labels in summary.labels]

    def placed(self) -> dict[int, Batch]:
        """This rank's micro-batches, by the place of their first image among the step's."""
        first = self.everyone[0]
        return {(each.number - first.number) * len(first.labels): each.batch for each in self.own}


def prepare(model: DetectionModel, settings: ExecutionSettings, ranks: Ranks) -> nn.Module:
    """The module to train: compiled if wanted, and wrapped for several ranks."""
    dtype = fastest_dtype(ranks.device, settings.precision)
    wants_compiling = ranks.device.type == "cuda" if settings.compile is None else settings.compile
    model.fast_paths.note_precision(dtype)
    model.compile_layers(Compiler(model.fast_paths, ranks.device, dtype, wants_compiling))
    return DistributedDataParallel(model, gradient_as_bucket_view=True) if ranks.size > 1 else model


def exchange(load: Callable[[], list[MicroBatch]], stopping: Callable[[], bool], ranks: Ranks) -> StepData:
    """Load this rank's share of a step, and learn the labels of everyone else's."""
    own: list[MicroBatch] = []

    def summarise() -> tuple[list[Summary], bool]:
        own.extend(load())
        summaries = [
            Summary(number, batch.labels, batch.fingerprints, batch.cropped_away, batch.without_masks, cursor)
            for number, batch, cursor in own
        ]
        return summaries, stopping()

    summaries, stops = zip(*ranks.gather(summarise), strict=True)
    everyone = sorted((each for part in summaries for each in part), key=lambda each: each.number)
    return StepData(own, everyone, any(stops))


def accumulate(
    state: State, module: nn.Module, data: StepData, ranks: Ranks, captioned: StepData | None = None
) -> dict[str, Tensor]:
    """Leave the whole step's gradient in the model, on every rank, and return the whole step's losses."""
    parts: dict[str, list[Tensor]] = defaultdict(list)

    def backward(losses: dict[str, Tensor]) -> None:
        total = torch.stack(list(losses.values())).sum()
        state.optimizer.scaler.scale(total * ranks.size).backward()  # DDP averages, where a sum is wanted
        for name, loss in (losses | {"total": total}).items():
            parts[name].append(loss.detach())

    # Caption images reach only some parameters, so they go first and past DDP. The last box batch reaches
    # them all, and shares whatever they have gathered.
    for losses in _align(state, captioned, ranks) if captioned else ():
        backward(losses)
    vocabularies = state.negatives.vocabularies(state.step, data.targets, data.placed())
    batches = [each.batch.to(ranks.device) for each in data.own]
    counts = _step_counts(state.model, batches, ranks)
    for micro_batch, batch, vocabulary in zip(data.own, batches, vocabularies, strict=True):
        vocabulary.step_counts = counts
        state.model.text.embed_labels(vocabulary)
        state.additions.add_open_texts(vocabulary)
        torch.manual_seed(stable_hash(state.recipe.seed, "micro-batch", micro_batch.number))
        more_to_come = micro_batch is not data.own[-1] and isinstance(module, DistributedDataParallel)
        with module.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
            with mixed_precision(ranks.device, state.recipe.run):
                losses = module(batch, vocabulary.to(ranks.device))
            backward(losses)
    return _add_up(parts, ranks)


def advance(state: State, data: StepData, captioned: StepData | None = None) -> None:
    """Record that the optimiser has taken this step."""
    state.negatives.turn_bank(state.step, data.targets)
    _mark_read(state, state.position, data)
    if captioned and state.caption_position:
        _mark_read(state, state.caption_position, captioned)
    state.step += 1


def _mark_read(state: State, position: Position, data: StepData) -> None:
    for summary in data.everyone:
        position.cursors[summary.number % position.layout.streams] = summary.cursor
        state.history.images.update(summary.fingerprints)


def _align(state: State, data: StepData, ranks: Ranks) -> Iterator[dict[str, Tensor]]:
    """The losses of each micro-batch of caption images."""
    assert state.additions.captions and isinstance(state.model, TwoStageDetector)
    for (first, batch), micro_batch in zip(data.placed().items(), data.own, strict=True):
        torch.manual_seed(stable_hash(state.recipe.seed, "caption micro-batch", micro_batch.number))
        texts = state.additions.captions.texts(data.targets, range(first, first + len(batch.counts)))
        with mixed_precision(ranks.device, state.recipe.run):
            losses = state.model.align(batch.images.to(ranks.device), texts.to(ranks.device))
        yield losses


def _step_counts(model: DetectionModel, batches: list[Batch], ranks: Ranks) -> Tensor | None:
    counts = [count for batch in batches if (count := model.count(batch)) is not None]
    if not counts:
        return None
    total = torch.stack(counts).sum(dim=0)
    if ranks.size > 1:
        dist.all_reduce(total)
    return total


def _add_up(parts: dict[str, list[Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    totals = torch.stack([torch.stack(losses).sum() for losses in parts.values()])
    if ranks.size > 1:
        dist.all_reduce(totals)
    return dict(zip(parts, totals, strict=True))
