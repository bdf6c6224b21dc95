"""One process for each GPU of this machine, joined for transformers' Trainer."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import distributed, multiprocessing

from ovd_manifests.errors import UserError


def process_count() -> int:
    return max(1, torch.cuda.device_count())


def run_on_each_gpu(work: Callable[[], None]) -> None:
    """If one process fails, the others are ended. With one GPU or none, the work is done here."""
    count = process_count()
    if count == 1:
        work()
        return
    with TemporaryDirectory() as name:
        folder = Path(name)
        try:
            multiprocessing.spawn(_run_rank, (count, folder, work), nprocs=count)
        except multiprocessing.ProcessRaisedException:
            if mistake := next(folder.glob("mistake-*"), None):
                raise UserError(mistake.read_text()) from None
            raise


def _run_rank(rank: int, count: int, folder: Path, work: Callable[[], None]) -> None:
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(rank)
    meeting = distributed.FileStore(str(folder / "meeting"), count)
    distributed.init_process_group("nccl" if on_gpu else "gloo", store=meeting, rank=rank, world_size=count)
    try:
        work()
    except UserError as error:
        (folder / f"writing-{rank}").write_text(str(error))
        (folder / f"writing-{rank}").rename(folder / f"mistake-{rank}")
        raise
    distributed.destroy_process_group()
