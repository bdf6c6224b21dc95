"""shards/*.tar: a webdataset sample for each image.

A sample has three members: the image's original bytes (`jpg`, `png`, ...), its record (`json`), and its
texts' embeddings (`npy`: float16 unit vectors, for `records.all_captions` and then `described_phrases`).
"""

import io
import tarfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from ovd_manifests.arrays import array_bytes, parse_array
from ovd_manifests.errors import UserError
from ovd_manifests.images import FORMATS
from ovd_manifests.ownership.layout import Layout
from ovd_manifests.records import ImageRecord
from ovd_manifests.store import Store

LAYOUT = Layout(
    r"(shards|captions)/[^/]+\.(tar|parquet)|(classes|skipped)\.parquet|prompts(-mean80)?\.npy|manifest\.json",
    ("shards", "captions"),
)
_RECORD = msgspec.json.Decoder(ImageRecord)


class Sample(NamedTuple):
    image: bytes  # for `images.decode_image(image, record.orientation)`
    record: ImageRecord
    embeddings: np.ndarray


def shard_name(number: int) -> str:
    return f"shards/{number:06d}.tar"


def write_shard(file: BinaryIO, number: int, samples: Iterable[Sample]) -> None:
    """The same samples always give the same bytes."""
    import webdataset  # imports torch, which a finished job's rerun never needs

    with webdataset.TarWriter(file, encoder=False, mtime=0, format=tarfile.USTAR_FORMAT) as tar:
        for index, sample in enumerate(samples):
            tar.write(
                {
                    "__key__": f"{number:06d}-{index:05d}",
                    _extension(sample.image): sample.image,
                    "json": msgspec.json.encode(sample.record),
                    "npy": array_bytes(sample.embeddings.astype(np.float16, copy=False)),
                }
            )


def read_shard(store: Store, name: str, images: int) -> Iterator[Sample]:
    """Stream a shard that the manifest says holds this many images."""
    count = 0
    with store.open(name) as file:
        try:
            for _, files in groupby(_members(file), lambda member: member[0]):
                members = {extension: data for _, extension, data in files}
                record = _RECORD.decode(members.pop("json"))
                embeddings = parse_array(members.pop("npy"))
                (image,) = members.values()
                count += 1
                yield Sample(image, record, embeddings)
        except (tarfile.TarError, KeyError, ValueError, EOFError) as error:
            raise UserError(f"{store.show(name)} is truncated or damaged after {count} images") from error
    if count != images:
        raise UserError(f"{store.show(name)} is truncated or damaged: {count} images instead of {images}")


def _members(file: BinaryIO) -> Iterator[tuple[str, str, bytes]]:
    """Keys, extensions and contents. webdataset's own reader would take seconds to import torch."""
    with tarfile.open(fileobj=file, mode="r|") as tar:
        for member in tar:
            if content := tar.extractfile(member):
                key, _, extension = member.name.rpartition(".")
                yield key, extension, content.read()


def _extension(image: bytes) -> str:
    """Named by content, since exports often hold PNGs called .jpg."""
    kind = str(Image.open(io.BytesIO(image), formats=FORMATS).format).lower()
    return "jpg" if kind in ("jpeg", "mpo") else kind
