"""One optimiser step's gradients, over any number of micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from torch.nn.parallel import DistributedDataParallel

from ovd_trainer.data.labels import Labels
from ovd_trainer.data.loader import Loaded
from ovd_trainer.data.streams import Cursor
from ovd_trainer.distributed import Ranks
from ovd_trainer.models.base import DetectionModel, mixed_precision
from ovd_trainer.recipe import RunSettings
from ovd_trainer.seeds import stable_hash
from ovd_trainer.training.state import State

RECOMPILE_LIMIT = 64  # Swin's blocks share their code, and come in eight kinds


class Summary(NamedTuple):
    """What other ranks need to know about a micro-batch."""

    number: int
    labels: list[Labels]
    fingerprints: list[int]
    cropped_away: int
    cursor: Cursor


class StepData(NamedTuple):
    own: list[Loaded]
    everyone: list[Summary]  # in order
    stop: bool  # whether any rank has been asked to

    @property
    def targets(self) -> list[Labels]:
        return [labels for summary in self.everyone for labels in summary.labels]


def prepare(model: DetectionModel, settings: RunSettings, ranks: Ranks) -> nn.Module:
    """The module to train: compiled if wanted, and wrapped for several ranks."""
    if settings.compile or (settings.compile is None and ranks.device.type == "cuda"):
        torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
        torch._dynamo.config.optimize_ddp = False  # layers are compiled one by one, so DDP overlaps anyway
        shape_config.use_duck_shape = False  # sizes that happen to be equal at first will not stay so
        model.compile_layers()
    return DistributedDataParallel(model, gradient_as_bucket_view=True) if ranks.size > 1 else model


def exchange(load: Callable[[], list[Loaded]], stopping: Callable[[], bool], ranks: Ranks) -> StepData:
    """Load this rank's share of a step, and learn the labels of everyone else's."""
    own: list[Loaded] = []

    def summarise() -> tuple[list[Summary], bool]:
        own.extend(load())
        return [Summary(n, b.labels, b.fingerprints, b.cropped_away, at) for n, b, at in own], stopping()

    summaries, stops = zip(*ranks.gather(summarise), strict=True)
    everyone = sorted((each for part in summaries for each in part), key=lambda each: each.number)
    return StepData(own, everyone, any(stops))


def accumulate(state: State, module: nn.Module, data: StepData, ranks: Ranks) -> dict[str, Tensor]:
    """Leave the whole step's gradient in the model, on every rank, and return the whole step's losses."""
    first, size = data.everyone[0].number, state.position.layout.micro_batch
    batches = {(loaded.number - first) * size: loaded.batch for loaded in data.own}
    vocabularies = state.negatives.vocabularies(state.step, data.targets, batches)
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for loaded, vocabulary in zip(data.own, vocabularies, strict=True):
        torch.manual_seed(stable_hash(state.recipe.seed, "micro-batch", loaded.number))
        more_to_come = loaded is not data.own[-1] and isinstance(module, DistributedDataParallel)
        with module.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
            with mixed_precision(ranks.device, state.recipe.run):
                losses = module(loaded.batch.to(ranks.device), vocabulary.to(ranks.device))
            total = torch.stack(list(losses.values())).sum()
            (total * ranks.size).backward()  # DDP averages, where a sum is wanted
        for name, loss in (losses | {"total": total}).items():
            parts[name].append(loss.detach())
    return _add_up(parts, ranks)


def advance(state: State, data: StepData) -> None:
    """Record that the optimiser has taken this step."""
    state.negatives.turn_bank(state.step, data.targets)
    for summary in data.everyone:
        state.position.cursors[summary.number % state.position.layout.streams] = summary.cursor
        state.history.images.update(summary.fingerprints)
    state.step += 1


def _add_up(parts: dict[str, list[Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    totals = torch.stack([torch.stack(losses).sum() for losses in parts.values()])
    if ranks.size > 1:
        dist.all_reduce(totals)
    return dict(zip(parts, totals, strict=True))
