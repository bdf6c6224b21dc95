"""Getting the captions of a damaged output back from its shards."""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache

from ovd_manifests.captions import CaptionRow, captions_bytes, captions_name
from ovd_manifests.checksums import file_info
from ovd_manifests.manifest import Manifest
from ovd_manifests.shards import read_shard, shard_name
from ovd_pipeline.jobs.shards.context import Context

Rows = dict[tuple[str, str], CaptionRow]


def salvage_captions(context: Context, manifest: Manifest, damaged: set[str]) -> set[str]:
    """Rebuild lost captions files from their shards. If one of those is lost too, they are all made anew."""
    out = context.ledger.out

    @lru_cache(maxsize=2)
    def rows_in(shard: str) -> Rows:
        rows = {}
        for image, record, _ in read_shard(out, shard, manifest.shards[shard]):
            checksum = file_info(image).sha256
            for item in record.objects:
                rows[record.id, item.id] = CaptionRow(
                    record.id,
                    item.id,
                    item.names[0],
                    item.bbox,
                    item.captions,
                    checksum,
                    item.descriptions,
                    item.negatives,
                )
        return rows

    doomed = set(damaged)
    for unit in range(-(-int(context.images.first_objects[-1]) // context.unit_objects)):
        if (name := captions_name(unit)) in damaged:
            shards = [shard for shard in _shards_of(context, unit) if shard in manifest.shards]
            if damaged.isdisjoint(shards):
                out.write(name, captions_bytes(_unit_rows(context, unit, shards, rows_in)))
                doomed.remove(name)
            else:
                doomed.update(shards)
    return doomed


def _shards_of(context: Context, unit: int) -> list[str]:
    objects = context.objects_of(unit)
    start, stop = context.images.holding(objects.start, objects.stop)
    first, last = (bisect_right(context.shard_starts, image) - 1 for image in (start, stop - 1))
    return [shard_name(number) for number in range(first, last + 1)]


def _unit_rows(
    context: Context, unit: int, shards: list[str], rows_in: Callable[[str], Rows]
) -> list[CaptionRow]:
    rows = {key: row for shard in shards for key, row in rows_in(shard).items()}
    keys = [
        (image.record.id, item_id)
        for image in context.images_to_caption(unit)
        for item_id in context.numbers_of(image, context.objects_of(unit))
    ]
    return [rows[key] for key in keys if key in rows]
