"""The report on a `captions` or `shards` output. It reads a sample of fixed size, whatever the output."""

import base64
import hashlib
import io
import random
from collections import Counter
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from ovd_manifests.classes import ClassRecord, read_classes
from ovd_manifests.drawing import draw_boxes
from ovd_manifests.images import decode_image
from ovd_manifests.manifest import Manifest
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.shards import read_shard
from ovd_manifests.skipped import read_skipped
from ovd_manifests.store import Store
from ovd_pipeline.datasets.geometry import crop_window
from ovd_pipeline.datasets.rare_names import NameFilter, read_lvis_validation
from ovd_pipeline.reports.page import render

SHARDS_READ = 24
IMAGES_READ = 480
CROPS_SHOWN = 240
CLASSES_SHOWN = 60
THUMBNAIL = 200
SEARCH = """
const search = document.getElementById("search"), cards = [...document.querySelectorAll(".card")];
search.addEventListener("input", () => {
  const wanted = search.value.trim().toLowerCase();
  const has = node => node.textContent.toLowerCase().includes(wanted);
  for (const card of cards) {
    card.hidden = ![...card.querySelectorAll("h3, li")].some(has);  // a negative is no match
    for (const line of card.querySelectorAll("li")) line.classList.toggle("hit", !!wanted && has(line));
  }
  document.getElementById("shown").textContent = cards.filter(card => !card.hidden).length;
});
"""


class Card(NamedTuple):
    title: str
    image_id: str
    picture: str  # a JPEG in base 64
    captions: list[str]
    descriptions: list[str]
    negatives: list[str]


def shards_page(out: Store, manifest: Manifest) -> str:
    classes = read_classes(out)
    used = sorted((record for record in classes if record.object_count), key=lambda c: -c.object_count)
    groups, cards = _sample(out, manifest)
    skipped = read_skipped(out)
    skipped = skipped.append_column("images", pc.is_null(skipped["object_id"]))
    skips = skipped.group_by("reason").aggregate([("images", "sum"), ("object_id", "count")])
    return render(
        "shards.html",
        title=out.root.rpartition("/")[2],
        manifest=manifest,
        counts=Counter(manifest.counts),
        cards=cards,
        classes=[(c.name, c.object_count) for c in used[:CLASSES_SHOWN]],
        classes_used=len(used),
        skips=skips.sort_by([("object_id_count", "descending")]).to_pylist(),
        text=_text_figures(groups, _novel_names(classes, manifest)) if groups else None,
        script=SEARCH,
        script_hash=base64.b64encode(hashlib.sha256(SEARCH.encode()).digest()).decode(),
    )


def _sample(out: Store, manifest: Manifest) -> tuple[list[list[str]], list[Card]]:
    """The captions of each object in the first images of shards spread over the output, and some crops."""
    names = list(manifest.shards)
    names = [names[at] for at in np.linspace(0, len(names) - 1, min(SHARDS_READ, len(names))).astype(int)]
    each_shard = IMAGES_READ // len(names)
    generator = random.Random(0)
    images = sum(min(each_shard, manifest.shards[name]) for name in names)
    groups = []
    cards = list[Card]()
    seen = 0
    for name in names:
        for sample in islice(read_shard(out, name, manifest.shards[name]), each_shard):
            record = sample.record
            seen += 1
            groups += [
                captions for captions in (record.captions, *(o.captions for o in record.objects)) if captions
            ]
            shown: list[ObjectRecord | None] = [*record.objects] or [None] * bool(record.captions)
            if count := min(len(shown), CROPS_SHOWN * seen // images - len(cards)):
                pixels = decode_image(sample.image, record.orientation)
                margin = manifest.settings.get("margin", 0.2)
                cards += [_card(record, item, pixels, margin) for item in generator.sample(shown, count)]
    return groups, cards


def _card(record: ImageRecord, item: ObjectRecord | None, pixels: Image.Image, margin: float) -> Card:
    window = crop_window(item.bbox, pixels.size, margin) if item else (0, 0, *pixels.size)
    crop = pixels.crop(window)
    scale = THUMBNAIL / max(crop.size)
    crop = crop.resize((max(1, round(crop.width * scale)), max(1, round(crop.height * scale))))
    if item:
        x, y, width, height = np.subtract(item.bbox, (*window[:2], 0, 0)) * scale
        crop = draw_boxes(crop, [(x, y, width, height)], [""])
    buffer = io.BytesIO()
    crop.save(buffer, "JPEG", quality=80)
    picture = base64.b64encode(buffer.getvalue()).decode()
    if item is None:
        return Card(record.file_name, record.id, picture, record.captions, [], [])
    return Card(", ".join(item.names), record.id, picture, item.captions, item.descriptions, item.negatives)


def _novel_names(classes: list[ClassRecord], manifest: Manifest) -> list[str]:
    """Visual Genome has no novel classes: they are LVIS's rare ones, if its file is still there."""
    path = manifest.settings.get("lvis_val")
    rare = read_lvis_validation(path).rare_names if path and Store(path).exists() else []
    return [record.name for record in classes if record.novel] + rare


def _text_figures(groups: list[list[str]], novel_names: list[str]) -> dict[str, Any]:
    captions = [caption for group in groups for caption in group]
    lengths = Counter(len(caption.split()) for caption in captions)
    novel = NameFilter(novel_names, ())
    mentions = [novel.mentions(caption) for caption in captions] if novel_names else []
    words = [[word.strip(".,") for caption in group for word in caption.lower().split()] for group in groups]
    return {
        "captions": len(captions),
        "mean_words": sum(length * count for length, count in lengths.items()) / len(captions),
        "lengths": [(length, lengths[length]) for length in range(1, max(lengths) + 1)],
        "distinct": len(set(captions)) / len(captions),
        "words_per_object": np.mean([len(set(each)) for each in words]),
        "novel_share": sum(map(bool, mentions)) / len(captions) if novel_names else None,
        "novel": Counter(name for each in mentions for name in each).most_common(20),
    }
