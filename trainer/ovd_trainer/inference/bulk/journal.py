"""What has been detected so far, so that a rerun asks the model only about images that are new or changed.

It is stored in parts, each written whole, which object storage allows too.
"""

import hashlib
import re
import time
from functools import lru_cache

import msgspec

from ovd_manifests.ownership.layout import RECORDS
from ovd_manifests.store import Store
from ovd_trainer.inference.result import Detection

FOLDER = f"{RECORDS}/detect"
PART_SECONDS = 10  # the most work that a killed run loses
PART_ENTRIES = 500
_PART = re.compile(
    rf"{FOLDER}/(?P<run>[0-9a-f]{{16}})-(?P<number>\d{{8}})-(?P<checksum>[0-9a-f]{{16}})\.json"
)


class Entry(msgspec.Struct, array_like=True):
    name: str  # the image's or frame's stem
    digest: str  # of the source's bytes
    size: tuple[int, int]
    detections: list[Detection]
    picture: str  # the digest of its picture, if one was drawn


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Journal:
    def __init__(self, out: Store, run: str) -> None:
        """`run` is a digest of the model and of all that it is asked. Other runs' entries are never used."""
        self._out = out
        self._run = run[:16]
        self._read = lru_cache(maxsize=2)(self._read_part)
        self._waiting: list[Entry] = []
        self._written_at = time.monotonic()
        parts = [match for name in out.names(FOLDER) if (match := _PART.fullmatch(name))]
        own = [part for part in parts if part["run"] == self._run]
        self._others = [part[0] for part in parts if part["run"] != self._run]
        self._next_number = max((int(part["number"]) + 1 for part in own), default=0)
        self._parts = {hash(name): part for part in own for name in self._read(part)}
        self.is_new = not own

    def find(self, name: str, digest: str) -> Entry | None:
        part = self._parts.get(hash(name))
        entry = self._read(part).get(name) if part else None
        return entry if entry and entry.digest == digest else None

    def add(self, entry: Entry) -> None:
        self._waiting.append(entry)
        if len(self._waiting) >= PART_ENTRIES or time.monotonic() - self._written_at > PART_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            data = msgspec.json.encode(self._waiting)
            self._out.write(f"{FOLDER}/{self._run}-{self._next_number:08d}-{digest_of(data)[:16]}.json", data)
            self._next_number += 1
        self._waiting = []
        self._written_at = time.monotonic()

    def forget_other_runs(self) -> None:
        for name in self._others:
            self._out.remove(name)

    def _read_part(self, part: re.Match[str]) -> dict[str, Entry]:
        """A damaged part counts as empty, so its images are done again."""
        data = self._out.read(part[0])
        if not digest_of(data).startswith(part["checksum"]):
            return {}
        return {entry.name: entry for entry in msgspec.json.decode(data, type=list[Entry])}
