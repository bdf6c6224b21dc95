"""The captioner's training data, cut into chunks that a worker can read by itself."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

from ovd_manifests.checked import CheckedStore
from ovd_manifests.errors import UserError
from ovd_manifests.images import ImageError
from ovd_manifests.manifest import read_manifest
from ovd_manifests.records import ImageRecord
from ovd_manifests.shards import read_shard
from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats.coco import read_image_ids
from ovd_pipeline.datasets.formats.coco_captions import read_coco_captions
from ovd_pipeline.datasets.formats.img2dataset import Archive, ArchiveReader, list_archives, read_downloads
from ovd_pipeline.datasets.image_files import ImageFinder
from ovd_pipeline.datasets.spec import load_spec
from ovd_pipeline.jobs.captioner.settings import SourceName, StyleSettings
from ovd_pipeline.jobs.captioner.vg_phrases import FILES as VG_FILES
from ovd_pipeline.jobs.captioner.vg_phrases import read_vg_phrases

CROPS_PER_CHUNK = 512
MAX_MISSING = 0.2


class Files(msgspec.Struct, tag=True):
    images: list[tuple[str, ImageRecord]]  # each with its file's location

    def read(self) -> Iterator[tuple[bytes, ImageRecord]]:
        return ((Store(path).read(""), record) for path, record in self.images)


class Downloaded(msgspec.Struct, tag=True):
    """One of img2dataset's tar files."""

    folder: str
    archive: Archive
    limit: int | None

    def read(self) -> Iterator[tuple[bytes, ImageRecord]]:
        store = Store(self.folder)
        archive = self.archive
        reader = ArchiveReader(store)
        for key, caption, _ in islice((d for d in read_downloads(store, archive) if d.succeeded), self.limit):
            try:
                data = reader.read(archive.name, key)
            except ImageError:
                data = b""
            yield data, ImageRecord(f"{archive.name}/{key}", key, 0, 0, [], captions=[caption])


class Captioned(msgspec.Struct, tag=True):
    """A shard of an earlier run, whose captions teach the region style."""

    folder: str
    name: str
    sha256: str
    images: int
    limit: int | None

    def read(self) -> Iterator[tuple[bytes, ImageRecord]]:
        store = CheckedStore(self.folder, read_manifest(Store(self.folder)).files)
        for sample in islice(read_shard(store, self.name, self.images), self.limit):
            for item in sample.record.objects:
                item.names = ["region"]
            yield sample.image, sample.record


Chunk = Files | Downloaded | Captioned


def source_paths(data: str) -> dict[SourceName, str]:
    coco = load_spec("coco_captions", data).annotations
    return {
        "coco": coco,
        "vg": f"{data}/vg/image_data.json",
        "cc3m": f"{data}/cc3m",
        "cc12m": f"{data}/cc12m",
    }


def _has_texts(name: SourceName, path: str) -> bool:
    """Other commands use these folders too, without the files that this one needs."""
    if name == "vg":
        return any(map(Store(posixpath.dirname(path)).exists, VG_FILES))
    return (
        Store(path).exists() if name == "coco" else any(file.endswith(".tar") for file in Store(path).sizes())
    )


def excluded_images(settings: StyleSettings, data: str) -> set[str]:
    """The COCO ids of the benchmarks' validation images."""
    ids: set[str] = set()
    for name in settings.exclude:
        path = load_spec(name, data).annotations
        if not Store(path).exists():
            raise UserError(
                f"{path} is needed to keep {name}'s images out of training. If you will not evaluate on it, "
                "change the list: --set 'exclude=[]'"
            )
        ids |= read_image_ids(path)
    return ids


def read_chunks(
    settings: StyleSettings, data: str, earlier_runs: list[str], counts: Counter[str]
) -> Iterator[Chunk]:
    paths = source_paths(data)
    sources = settings.sources
    if sources is None:
        sources = [] if earlier_runs else [name for name, path in paths.items() if _has_texts(name, path)]
    if not sources and not earlier_runs:
        raise UserError(
            f"there is nothing to train on: expected any of {', '.join(paths.values())}, or --captions-from"
        )
    for name in sources:
        if not Store(paths[name]).exists():
            raise UserError(f"source '{name}' is missing: expected {paths[name]}")
        if name == "coco":
            records = read_coco_captions(paths[name]).images
            folders = load_spec("coco_captions", data).images
            yield from _file_chunks(islice(records, settings.limit), folders, counts)
        elif name == "vg":
            records = read_vg_phrases(f"{data}/vg", needs_coco_ids=bool(settings.exclude))
            yield from _file_chunks(islice(records, settings.limit), load_spec("vg_all", data).images, counts)
        else:
            store = Store(paths[name])
            archives = list_archives(store)[: 1 if settings.limit else None]
            yield from (Downloaded(store.location, archive, settings.limit) for archive in archives)
    for store in map(Store, earlier_runs):
        manifest = read_manifest(store, "shards")
        left = settings.limit
        if "captioner" not in manifest.models:
            raise UserError(f"{store.show()} has no pseudo captions to learn from")
        for shard, images in manifest.shards.items():
            if left != 0:
                yield Captioned(store.location, shard, manifest.files[shard].sha256, images, left)
                left = left and max(0, left - images)


def _file_chunks(records: Iterable[ImageRecord], folders: list[str], counts: Counter[str]) -> Iterator[Files]:
    finder = ImageFinder(folders)
    chunk = Files([])
    crops = 0
    found = 0
    missing = 0
    for record in (record for record in records if record.captions or record.objects):
        file = finder.find(record.file_name)
        if isinstance(file, str):
            counts[f"skipped images: {file}"] += 1
            missing += 1
            continue
        chunk.images.append((f"{finder.stores[file.folder].location}/{file.name}", record))
        found += 1
        crops += max(1, len(record.objects))
        if crops >= CROPS_PER_CHUNK:
            yield chunk
            chunk = Files([])
            crops = 0
    if missing > MAX_MISSING * (found + missing):
        raise UserError(f"{missing:,} of {found + missing:,} images were not found in {', '.join(folders)}")
    if chunk.images:
        yield chunk
