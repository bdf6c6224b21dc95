"""A corpus: concepts.parquet, embeddings.npy with a row for each concept, and centroids-K.npy."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ovd_manifests.arrays import read_array, read_table, table_bytes
from ovd_manifests.checked import CheckedStore
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef, damaged_files, read_manifest
from ovd_manifests.store import Store

CONCEPTS = "concepts.parquet"
EMBEDDINGS = "embeddings.npy"  # float16 [concepts, width], unit vectors
EXCLUDED = "excluded.parquet"  # the concepts that --exclude removed, with the same columns

_SCHEMA = pa.schema({"name": pa.string(), "sources": pa.list_(pa.string()), "mentions": pa.int64()})


class Concept(NamedTuple):
    name: str
    sources: list[str]
    mentions: int = 0  # summed over the sources that count them


def centroids_name(clusters: int) -> str:
    """float32 [clusters, width], unit vectors."""
    return f"centroids-{clusters}.npy"


def concepts_bytes(concepts: Sequence[Concept]) -> bytes:
    return table_bytes(pa.Table.from_pylist([concept._asdict() for concept in concepts], _SCHEMA))


def read_concepts(store: Store) -> list[Concept]:
    return [Concept(**row) for row in read_table(store, CONCEPTS).to_pylist()]


class Corpus:
    """A finished corpus. Its files are read and checked when they are first used."""

    def __init__(self, store: Store) -> None:
        self.manifest = read_manifest(store, "corpus")
        self.store = CheckedStore(store.url, self.manifest.files)
        for name, problem in damaged_files(store, self.manifest.files, checksums=False).items():
            raise UserError(f"{store.show(name)}: {problem}; rerun the command that made this corpus")
        self.text_encoder: ModelRef = self.manifest.models["text_encoder"]
        self.template: str = self.manifest.settings["template"]  # each name went in place of its {}
        matches = (re.fullmatch(r"centroids-(\d+)\.npy", name) for name in self.manifest.files)
        self.cluster_counts = sorted(int(match[1]) for match in matches if match)

    @cached_property
    def concepts(self) -> list[Concept]:
        return read_concepts(self.store)

    @cached_property
    def embeddings(self) -> np.ndarray:
        """float32 [concepts, width]."""
        return read_array(self.store, EMBEDDINGS).astype(np.float32)

    def centroids(self, clusters: int) -> np.ndarray:
        """float32 [clusters, width]."""
        if clusters not in self.cluster_counts:
            raise UserError(
                f"{self.store.show()} has no clustering into {clusters}, only into "
                f"{', '.join(map(str, self.cluster_counts))}: build one with --set 'clusters=[{clusters}]'"
            )
        return np.array(read_array(self.store, centroids_name(clusters)))
