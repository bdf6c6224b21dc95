"""Keeping passwords, signatures and this machine's paths out of messages and of files that people share.

A shared file names a local path as `.../NAME#DIGEST`. The machine that wrote it keeps the whole path under
that digest in its cache, so that there a checkpoint still finds the folder of its text encoder.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

# An S3 secret may contain slashes, and a password an @. Digits and then a slash are a port and a path.
_PASSWORD = re.compile(r"(?<=://)[^\s/:]*:(?!\d+/)[^\s@]*@(?:[^\s/]*@)?")
_TOKEN = re.compile(r"(https?://)[^\s/]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*?(?=[.,:;'\")\]]*(?:\s|$))")
_HIDDEN_PATH = re.compile(r"\.\.\./.*#([0-9a-f]{16})", re.DOTALL)


def without_secrets(text: str) -> str:
    """Any text, with the credentials and the query taken out of each URL in it."""
    return _QUERY.sub(r"\1", _TOKEN.sub(r"\1", _PASSWORD.sub("", text)))


def shareable(location: str) -> str:
    """A path or URL as a shared file may hold it. Relative paths and models' names stay as they are."""
    path = location.removeprefix("file://")
    if not path.startswith("/"):
        return without_secrets(location)
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    with suppress(OSError):  # with a read-only home, the user gives the path again when it is needed
        if not _note(digest).exists():
            _note(digest).parent.mkdir(parents=True, exist_ok=True)
            _note(digest).write_bytes(os.fsencode(path))
    return f".../{Path(path).name}#{digest}"


def locate(location: str) -> str:
    """The path that `shareable` hid, if this machine knows it. Anything else stays as it is."""
    if match := _HIDDEN_PATH.fullmatch(location):
        with suppress(OSError):
            return os.fsdecode(_note(match[1]).read_bytes()) or location
    return location


def is_local_path(location: str) -> bool:
    """Whether this is an absolute path, hidden or not."""
    return location.startswith("/") or bool(_HIDDEN_PATH.fullmatch(location))


def cache_folder() -> Path:
    return Path(os.environ.get("OVD_CACHE") or Path.home() / ".cache" / "ovdkit")


def _note(digest: str) -> Path:
    return cache_folder() / "paths" / digest
