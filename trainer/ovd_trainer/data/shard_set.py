"""A pipeline's output, checked and opened for reading."""

import os
import time
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from ovd_manifests.arrays import read_array
from ovd_manifests.checked import CheckedStore
from ovd_manifests.classes import CLASSES, MEAN_PROMPTS, PROMPTS, read_classes
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import damaged_files, read_manifest
from ovd_manifests.shards import Sample, read_shard
from ovd_manifests.store import Store
from ovd_trainer.seeds import stable_hash

RETRY_SECONDS = (1, 2, 4, 8, 16, 32)  # the waits after failures in a row to read a remote shard


class ShardSet:
    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        store = Store(url)
        self.manifest = read_manifest(store, "shards")
        self.names = list(self.manifest.shards)
        self.images = sum(self.manifest.shards.values())
        if not self.images:
            raise UserError(f"{self.url} holds no images")
        needed = {*self.names, CLASSES, PROMPTS, MEAN_PROMPTS}
        files = {name: info for name, info in self.manifest.files.items() if name in needed}
        for name, problem in damaged_files(store, files, checksums=False).items():
            raise UserError(f"{store.show(name)} is truncated or damaged: {problem}")
        self.bytes = sum(files[name].size for name in self.names)
        self.fingerprint = stable_hash(*(files[name].sha256 for name in (*self.names, CLASSES)))
        self.classes = read_classes(self._store())
        self.text_encoder = self.manifest.models["text_encoder"]

    def prompts(self, mean: bool = False) -> np.ndarray:
        """float16 [classes, templates, width]; the mean of the 80 templates counts as a single one."""
        if mean and MEAN_PROMPTS not in self.manifest.files:
            raise UserError(
                f"labels.mean_prompt needs {MEAN_PROMPTS}, which {self.url} lacks: "
                "build the shards with --set mean_prompt=true"
            )
        store = self._store()
        return read_array(store, MEAN_PROMPTS)[:, None] if mean else read_array(store, PROMPTS)

    def read(self, start: int, stop: int, order: Sequence[str] | None = None) -> Iterator[Sample]:
        """Stream a range of the images, counted through the shards in the given order."""
        store = self._store()
        for name in order or self.names:
            count = self.manifest.shards[name]
            if start < count and max(start, 0) < stop:
                yield from _read_patiently(store, name, count, max(start, 0), stop)
            start -= count
            stop -= count

    def _store(self) -> Store:
        """Made for each use, since a remote file system does not survive a fork."""
        return CheckedStore(self.url, self.manifest.files)


def _read_patiently(store: Store, name: str, count: int, start: int, stop: int) -> Iterator[Sample]:
    """A range of one shard. When a remote read fails, it goes on from the first sample not yet given."""
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            for sample in islice(read_shard(store, name, count), start, stop):
                yield sample
                start += 1
                waits = iter(RETRY_SECONDS)
            return
        except Exception as error:  # each file system's client has its own, with no common base
            if store.is_local or isinstance(error, FileNotFoundError | PermissionError):
                raise
            if (wait := next(waits, None)) is None:
                raise UserError(f"gave up reading {store.show(name)} at image {start}: {error}") from None
            time.sleep(wait)
