"""The few lines that a run or an inspection ends with."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping

from tqdm import tqdm

from ovd_manifests.manifest import Manifest
from ovd_manifests.skipped import read_skipped
from ovd_manifests.store import Store
from ovd_pipeline.captioning.files import STYLE_CONFIG

FROM_SOURCE = "concepts from "  # begins the keys of a corpus's counts by source
STAND_IN_NOTE = (
    "This is a stand-in for the paper's 28,535 concepts: CLIP's whole-word nouns and ImageNet's synonyms "
    "take the place of those mined from COCO Captions and CC3M."
)
_NOTES = {
    "boxes_clipped": "boxes clipped to their image",
    "size_mismatches": "images whose size is not the declared one",
    "images_resized": "images resized since they were labelled, whose boxes were scaled",
    "images_rotated": "images turned by their EXIF orientation",
    "texts_truncated": "texts cut at the encoder's context length",
    "crowds": "crowds, which are kept for evaluation and not captioned",
    "blank_captions": "blank captions",
    "lines_without_letters": "lines of concept lists left out for having no letter",
    "rare_concepts": "mined concepts left out as too rare",
    "excluded_concepts": "concepts left out by --exclude, listed in excluded.parquet",
}


def skip_lines(skips: Iterable[tuple[bool, str]]) -> list[str]:
    """From whether each skip is an image's own, and its reason."""
    counts = Counter(skips)
    lines = []
    for is_image, noun in ((True, "images"), (False, "objects")):
        reasons = {reason: count for (kind, reason), count in counts.most_common() if kind == is_image}
        if reasons:
            listed = ", ".join(f"{reason} {count:,}" for reason, count in reasons.items())
            lines.append(f"skipped {noun}: {sum(reasons.values()):,} ({listed})")
    return lines


def note_lines(counts: Mapping[str, int]) -> list[str]:
    return [f"{text}: {counts[key]:,}" for key, text in _NOTES.items() if counts.get(key)]


def ran_lines(ran: Mapping[str, Mapping[str, list[str]]]) -> list[str]:
    """From `Manifest.ran`."""
    return [
        f"{stage} ran with: " + ", ".join(f"{name} {' or '.join(values)}" for name, values in facts.items())
        for stage, facts in ran.items()
    ]


def seconds_line(manifest: Manifest) -> str:
    return "worker seconds: " + ", ".join(f"{name} {value:,.1f}" for name, value in manifest.seconds.items())


def summarise(out: Store, manifest: Manifest) -> str:
    counts = Counter(manifest.counts)
    skipped = read_skipped(out)
    size = tqdm.format_sizeof(sum(info.size for info in manifest.files.values()), "B")
    lines = [f"images: {counts['images']:,}, objects: {counts['objects']:,}, classes: {counts['classes']:,}"]
    if counts["image_captions"]:
        lines = [
            f"images: {counts['images']:,}, captions: {counts['image_captions']:,}, "
            f"concepts: {counts['classes']:,}"
        ]
    if split_from := manifest.settings.get("split_from"):
        lines.append(f"split defined by: {split_from}")
    if manifest.settings.get("lvis_val") and manifest.settings.get("name_match", "head") == "head":
        lines.append('rare classes were removed only as the heads of names, so "fedora hat" stayed')
    if wanted := manifest.settings.get("captions_per_object"):
        short = counts["objects_short_of_captions"]
        lines.append(f"captions: {counts['captions']:,}; objects with fewer than {wanted}: {short:,}")
    if manifest.settings.get("questions"):
        lines.append(
            f"descriptions: {counts['descriptions']:,}, of {counts['objects_described']:,} objects; "
            f"negatives: {counts['negatives']:,}"
        )
    lines += skip_lines(
        zip(skipped["object_id"].is_null().to_pylist(), skipped["reason"].to_pylist(), strict=True)
    )
    lines += note_lines(counts) + ran_lines(manifest.ran)
    lines.append(seconds_line(manifest))
    return "\n  ".join([f"{out.show()} is complete (shards: {len(manifest.shards):,}, {size})", *lines])


def source_counts(manifest: Manifest) -> dict[str, int]:
    """How many of a corpus's concepts each source has."""
    counts = manifest.counts.items()
    return {key.removeprefix(FROM_SOURCE): count for key, count in counts if key.startswith(FROM_SOURCE)}


def summarise_corpus(out: Store, manifest: Manifest) -> str:
    counts = manifest.counts
    settings = manifest.settings
    lines = [
        f"concepts: {counts['concepts']:,}, clusters: {' and '.join(map(str, settings['clusters']))}",
        "sources: " + ", ".join(f"{name} {count:,}" for name, count in source_counts(manifest).items()),
        *([f"captions mined: {counts['captions']:,}"] if "captions" in counts else []),
        *note_lines(counts),
        *([STAND_IN_NOTE] if settings["stand_in"] else []),
        seconds_line(manifest),
    ]
    return "\n  ".join([f"{out.show()} is complete", *lines])


def summarise_captioner(out: Store, manifest: Manifest) -> str:
    losses = json.loads(out.read(STYLE_CONFIG))["held_out_loss"]
    lines = [
        ", ".join(f"{name}: {count:,}" for name, count in manifest.counts.items()),
        "held-out loss: "
        + ", ".join(f"{name.replace('_', ' ')} {loss:.3f}" for name, loss in losses.items()),
        f"use it with: --set captioner={out.show()}",
    ]
    return "\n  ".join([f"{out.show()} is complete", *lines])
