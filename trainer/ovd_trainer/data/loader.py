"""Which rank and worker makes which micro-batch.

Micro-batches are numbered through the whole run. Number n comes from stream n % streams and goes to rank
n % ranks. The stream count is a multiple of ranks x workers, so each stream has a single reader.
"""

import math
import signal
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ovd_manifests.errors import UserError
from ovd_trainer.data.batches import Batch, collate
from ovd_trainer.data.streams import Cursor, Layout, Streams
from ovd_trainer.distributed import Ranks
from ovd_trainer.recipe import ExecutionSettings, Recipe

T = TypeVar("T")
MIN_STREAMS = 8  # mixes several shards into each step, and gives 1, 2, 4 or 8 readers the same batches
GPU_WORKERS = 4


class Position(msgspec.Struct):
    """How far the data has been read."""

    layout: Layout
    cursors: list[Cursor]  # for each stream


class MicroBatch(NamedTuple):
    number: int
    batch: Batch
    cursor: Cursor  # of its stream, after it


def worker_count(settings: ExecutionSettings, device: torch.device) -> int:
    if settings.workers is None:
        return GPU_WORKERS if device.type == "cuda" else 0
    return settings.workers


def plan_position(recipe: Recipe, ranks: Ranks, images: int, saved: Position | None = None) -> Position:
    """The saved position if this hardware can follow it; otherwise the start of a new epoch."""
    if recipe.batch < ranks.size:
        raise UserError(f"batch is {recipe.batch}, too few images for {ranks.size} ranks")
    largest = min(recipe.training_micro_batch, recipe.batch // ranks.size)
    micro_batch = max(size for size in range(1, largest + 1) if recipe.batch % size == 0)
    readers = ranks.size * max(1, worker_count(recipe.run, ranks.device))
    epoch = 0
    if saved:
        if saved.layout.micro_batch == micro_batch and saved.layout.streams % readers == 0:
            return saved
        epoch = saved.layout.first_epoch + sum(cursor.image for cursor in saved.cursors) // images + 1
    streams = math.ceil(MIN_STREAMS / readers) * readers
    return Position(Layout(streams, micro_batch, epoch), [Cursor()] * streams)


def load_steps(
    streams: Streams, cursors: list[Cursor], first_step: int, ranks: Ranks
) -> Generator[list[MicroBatch], None, None]:
    """This rank's micro-batches for each optimiser step, without end."""
    per_step = streams.recipe.batch // streams.layout.micro_batch

    def numbers(step: int) -> range:
        first = step * per_step
        return range(first + (ranks.rank - first) % ranks.size, first + per_step, ranks.size)

    read = partial(_read, streams, list(cursors), numbers(first_step)[0], ranks.size)
    workers = worker_count(streams.recipe.run, ranks.device)
    loaded = in_workers(read, workers, ranks.device, ahead=math.ceil(per_step / ranks.size))
    try:
        for step in count(first_step):
            yield [next(loaded) for _ in numbers(step)]
    finally:
        loaded.close()


def _read(
    streams: Streams, cursors: list[Cursor], first: int, ranks: int, worker: int, workers: int
) -> Iterator[MicroBatch]:
    reader = ThreadPoolExecutor(1)
    sources = [streams.batches(stream, cursor, reader) for stream, cursor in enumerate(cursors)]
    try:
        for number in count(first + worker * ranks, ranks * workers):
            visits, cursor = next(sources[number % len(sources)])
            yield MicroBatch(number, collate(visits, streams.recipe.has_masks), cursor)
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


def in_workers(
    produce: Callable[[int, int], Iterator[T]], workers: int, device: torch.device, ahead: int = 0
) -> Generator[T, None, None]:
    """The items of `produce(worker, workers)` from each worker process in turn; with none, from this one."""
    if not workers:
        yield from produce(0, 1)
        return
    loader = DataLoader(
        _Produced(produce),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=math.ceil(ahead / workers) + 2,
        pin_memory=device.type == "cuda",
        worker_init_fn=_outlive_stop_signals,
    )
    for item in loader:
        if isinstance(item, Exception):
            raise item
        yield item


class _Produced(IterableDataset):
    def __init__(self, produce: Callable[[int, int], Iterator[Any]]) -> None:
        self.produce = produce

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker is not None
        try:
            yield from self.produce(worker.id, worker.num_workers)
        except (UserError, OSError) as error:
            yield error  # if raised here, torch would paste a traceback into its message


def _unchanged(item: T) -> T:
    return item


def _outlive_stop_signals(_worker: int) -> None:
    """Schedulers signal every process of a job, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
