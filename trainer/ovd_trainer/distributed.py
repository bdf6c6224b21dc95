"""The processes that `torchrun` starts, or the only one."""

import atexit
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ovd_corpus.hardware import check_gpu, default_device
from ovd_manifests.errors import UserError

T = TypeVar("T")
TIMEOUT = timedelta(hours=1)  # ranks wait while the first one downloads, saves or scores
CONNECT_TIMEOUT = timedelta(seconds=45)
ARRIVAL_SECONDS = 600  # for the slowest node to import torch
_ARRIVED = "arrived"  # the key under which the ranks count themselves
_FAILED = "failed"  # the key under which the first rank to fail leaves its number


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
    """An error on one rank ends the processes of all."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(default_device())
        return
    shared, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store = dist.PrefixStore(f"ovdkit-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
    with _ending_together(store.clone(), rank):  # a connection is blocked for as long as one call waits
        ranks = Ranks(_own_device(), rank, size)
        _wait_for_all(store, size)
        _check_gloo(store, rank, size)
        # Python objects go through gloo, so that exchanging them never waits for a GPU.
        backend = "cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=TIMEOUT, store=store, rank=rank, world_size=size)
        yield ranks
    ranks.gather(lambda: None)  # the store may go with the first rank, so all must have stopped watching it
    dist.destroy_process_group()  # only on success, since it waits for the other ranks


def _own_device() -> torch.device:
    device = default_device()
    if device.type == "mps":
        raise UserError("an Apple GPU trains in one process: leave out torchrun, or OVD_DEVICE")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"more ranks on this node than its {torch.cuda.device_count()} GPUs")
    check_gpu(index)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _wait_for_all(store: dist.Store, size: int) -> None:
    store.add(_ARRIVED, 1)
    deadline = time.monotonic() + ARRIVAL_SECONDS
    while (arrived := store.add(_ARRIVED, 0)) < size:
        if time.monotonic() > deadline:
            raise UserError(f"only {arrived} of {size} ranks have started: see the other nodes' messages")
        time.sleep(0.1)


def _check_gloo(store: dist.Store, rank: int, size: int) -> None:
    """Connect once with a short timeout. Behind a firewall, the real group would wait for an hour."""
    try:
        dist.ProcessGroupGloo(dist.PrefixStore("trial", store), rank, size, CONNECT_TIMEOUT)
    except RuntimeError as error:
        raise UserError(
            f"rank {rank} on {socket.gethostname()} cannot reach the others through gloo, which training "
            "needs beside NCCL. Gloo listens on the address of the host's name: set GLOO_SOCKET_IFNAME on "
            f"every node to an interface that all can reach, such as eth0 ({str(error).splitlines()[0]})"
        ) from None


@contextmanager
def _ending_together(store: dist.Store, rank: int) -> Iterator[None]:
    """A rank that waits inside NCCL notices neither another's end nor SIGTERM, so a thread keeps watch."""
    is_over = threading.Event()

    def end_if_another_failed() -> None:
        if failure := _failure(store):
            print(f"rank {rank} stops, since {failure}", file=sys.stderr)
            _exit_at_once()

    def watch() -> None:
        while not is_over.wait(1):
            end_if_another_failed()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        is_over.set()
        if isinstance(error, RuntimeError):  # most likely only the lost connection to a rank that has failed
            end_if_another_failed()
        with suppress(RuntimeError):
            store.compare_set(_FAILED, "", str(rank))
        atexit.register(_exit_at_once)  # after the error is shown, and before NCCL's destructors wait
        raise
    finally:
        is_over.set()
        watcher.join()


def _failure(store: dist.Store) -> str | None:
    try:
        return f"rank {store.get(_FAILED).decode()} failed" if store.check([_FAILED]) else None
    except dist.DistError:  # the first node keeps the store
        return "the first node has gone"


def _exit_at_once() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
