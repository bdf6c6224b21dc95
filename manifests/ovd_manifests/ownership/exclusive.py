"""Resumable runs that one process has to itself, in a local or mounted folder.

The lock is the kernel's, so it ends with its process however that dies, and child processes do not inherit
it. Some shared file systems have no locks. There the newer process takes over, and the older one finds out
before it next writes.
"""

import errno
import fcntl
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ovd_manifests.errors import UserError
from ovd_manifests.ownership.layout import (
    RECORDS,
    Layout,
    Recogniser,
    recognise_nothing,
    refuse_foreign_files,
)
from ovd_manifests.store import Store

_LOCK = f"{RECORDS}/lock"
_OWNER = f"{RECORDS}/owner"  # the latest process to use the folder; from then on the layout's names are ours
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_locked_here: set[Path] = set()  # the kernel would grant this process a lock that it already holds


@dataclass
class Owner:
    out: Store
    signature: bytes

    def check(self) -> None:
        """Call before each write."""
        if not self.out.exists(_OWNER) or self.out.read(_OWNER) != self.signature:
            raise UserError(f"{self.out.show()} was deleted or taken by another run, so this one has stopped")


def check_names_free(out: Store, layout: Layout, released: Recogniser = recognise_nothing) -> None:
    present = layout.present(out)  # listed first, since a rival signs the folder before it writes
    if not out.exists(_OWNER):
        refuse_foreign_files(out, [name for name in present if not released(out, name)])


@contextmanager
def exclusive_use(out: Store, layout: Layout, released: Recogniser = recognise_nothing) -> Iterator[Owner]:
    """Refuses a folder that another live process is using, or where others' files have the layout's names."""
    if not out.is_local:
        raise UserError(f"--out {out.show()} must be a local or mounted folder")
    check_names_free(out, layout, released)
    with _lock(out):
        signature = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n".encode()
        out.write(_OWNER, signature)
        layout.remove_temporary_files(out)
        yield Owner(out, signature)


@contextmanager
def _lock(out: Store) -> Iterator[None]:
    path = Path(out.path(_LOCK)).resolve()
    if path in _locked_here:
        raise _in_use(out)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise _in_use(out) from None
        _locked_here.add(path)
        try:
            yield
        finally:
            _locked_here.remove(path)


def _in_use(out: Store) -> UserError:
    who = out.read(_OWNER).decode().partition("\n")[0] if out.exists(_OWNER) else "just started"
    return UserError(f"{out.show()} is in use by another run ({who}): stop that one, or use another --out")
