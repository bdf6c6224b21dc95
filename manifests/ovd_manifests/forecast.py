"""What both programs' dry runs share: trying the output's place, and putting estimates into words."""

import os
import resource
import shutil
import sys
import uuid
from pathlib import Path

from tqdm import tqdm

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store


def check_writable(out: Store) -> None:
    """It leaves nothing behind, not even the folder."""
    if not out.is_local:
        probe = f".ovd-{uuid.uuid4().hex}.partial"
        out.write(probe, b"")
        out.remove(probe)
        return
    folder = nearest_folder(Path(out.root))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"cannot write {out.show()}: {folder} is not a folder that you may write to")


def disk_line(needed: float, out: Store) -> str:
    if not out.is_local:
        return f"storage: {in_bytes(needed)}"
    free = shutil.disk_usage(nearest_folder(Path(out.root))).free
    return f"disk: {in_bytes(needed)}, of {in_bytes(free)} free" + (": TOO LITTLE" if free < needed else "")


def peak_memory() -> int:
    """Of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_bytes(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def nearest_folder(folder: Path) -> Path:
    """The folder itself, or if it is not there yet, the one that it would be made in."""
    return next(each for each in (folder, *folder.absolute().parents) if each.exists())
