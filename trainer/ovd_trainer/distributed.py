"""The processes that `torchrun` starts, or the only one."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ovd_corpus.hardware import default_device
from ovd_manifests.errors import UserError

T = TypeVar("T")
TIMEOUT = timedelta(hours=1)  # ranks wait while the first one downloads, saves or scores


class Ranks(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result, on every rank. A user's error on one is raised on all, so that none waits."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: object = work()
        except (UserError, OSError) as error:
            outcome = error
        dist.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def collect(self, work: Callable[[], list[T]]) -> list[T]:
        """Every rank's items on the first rank, and none on the others, which so need no room for them."""
        own: list[T] = []
        self.gather(lambda: own.extend(work()))
        if self.size == 1:
            return own
        parts: list[Any] = [[] for _ in range(self.size)]
        dist.gather_object(own, parts if self.is_first else None)
        return [item for part in parts for item in part]

    def on_first(self, work: Callable[[], T]) -> T:
        """Do something once, while the other ranks wait for its result."""
        results: list[Any] = self.gather(work if self.is_first else lambda: None)
        return results[0]

    def say(self, message: str) -> None:
        if self.is_first:
            print(message, file=sys.stderr, flush=True)


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    device = default_device()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise UserError(f"more ranks on this node than its {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device)
    # Python objects go through gloo, so that exchanging them never waits for a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
