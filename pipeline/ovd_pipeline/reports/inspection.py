"""A look at a dataset before spending hours on it. No model is loaded."""

import io
import os
import re
from collections import Counter

import numpy as np
from PIL import Image

from ovd_manifests.drawing import draw_boxes
from ovd_manifests.ownership.layout import Layout
from ovd_manifests.ownership.results import Results
from ovd_manifests.store import Store
from ovd_pipeline.datasets.loading import Loaded, Loader, prefetch
from ovd_pipeline.datasets.plan import Plan, make_plan
from ovd_pipeline.datasets.spec import Spec
from ovd_pipeline.reports.summary import note_lines, skip_lines
from ovd_pipeline.reports.unclear_names import name_advice

IMAGES_OPENED = 200
PREVIEWS = 8
PREVIEW_SIDE = 1280
LAYOUT = Layout(r"preview-\d\d+\.jpg")


def inspect_dataset(spec: Spec, out: Store) -> str:
    """Count everything, open images spread over the dataset, and draw a few, unusual ones among them."""
    earlier = LAYOUT.present(out)
    results = Results(out, earlier, _is_released_preview)
    plan = make_plan(spec, with_captions=True)
    loader = Loader(spec, True, plan.survey.framing)
    numbers = np.linspace(0, len(plan.files) - 1, min(IMAGES_OPENED, len(plan.files))).round().astype(int)
    skips = list(plan.skips)
    counts = Counter[str]()
    previews: list[str] = []
    threads = min(8, os.cpu_count() or 1)
    for index, loaded in enumerate(prefetch(loader.load, map(plan.image, numbers), threads, threads)):
        skips += loaded.skips
        is_new_oddity = bool(+loaded.counts) and any(counts[key] < 2 for key in +loaded.counts)
        counts += loaded.counts
        is_due = index * PREVIEWS >= len(previews) * len(numbers)
        if loaded.pixels is not None and (is_due or is_new_oddity):
            previews.append(f"preview-{len(previews):02d}.jpg")
            results.write(previews[-1], _preview(loaded))
    for name in set(earlier) - set(previews):
        results.remove(name)

    used = Counter[str]()
    for record in (plan.image(number).record for number in range(len(plan.files))):
        used.update(
            [item.names[0] for item in record.objects] + [plan.classes[r].name for r in record.concepts]
        )
    lines = [
        f"read: {plan.input_images:,} images, {plan.input_objects:,} objects",
        *([f"split defined by: {plan.split_from}"] if plan.split_from else []),
        f"planned: {len(plan.files):,} images, {plan.objects:,} objects, {len(plan.classes):,} classes",
        "commonest: " + ", ".join(f"{name} {count:,}" for name, count in used.most_common(15)),
        *_advice_on_names(spec, plan, used),
        f"images opened: {len(numbers):,}",
        *skip_lines((skip.object_id is None, skip.reason) for skip in skips),
        *note_lines(counts),
        f"pictures with boxes: {len(previews)}, in {out.show()}",
    ]
    return "\n  ".join([f"{spec.annotations} ({spec.format})", *lines])


def _advice_on_names(spec: Spec, plan: Plan, used: Counter[str]) -> list[str]:
    """Commonest class first. A benchmark's names are not the user's to change."""
    if plan.benchmark or spec.downloads or spec.has_image_captions or spec.format == "visual_genome":
        return []
    lines = name_advice(sorted(plan.classes, key=lambda each: -used[each.name]))
    if not spec.subject:
        lines.append(
            "if a name has two meanings, as 'pawn' has, give the pictures' topic: --set subject=TOPIC"
        )
    return lines


def _is_released_preview(out: Store, name: str) -> bool:
    """ovdkit 0.2 left no mark in its previews, but Pillow began them all with the same header and tables."""
    sample = io.BytesIO()
    Image.new("RGB", (1, 1)).save(sample, "JPEG", quality=90)
    header = sample.getvalue().partition(b"\xff\xc0")[0]  # up to the picture's size
    data = out.read(name)
    is_alone = all(re.fullmatch(LAYOUT.pattern, other) for other in out.sizes())
    return is_alone and data.startswith(header) and max(Image.open(io.BytesIO(data)).size) <= PREVIEW_SIDE


def _preview(loaded: Loaded) -> bytes:
    assert loaded.pixels is not None
    picture = loaded.pixels.copy()
    objects = loaded.record.objects
    picture.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    boxes = np.array([item.bbox for item in objects]) * (picture.width / loaded.record.width)
    buffer = io.BytesIO()
    draw_boxes(picture, boxes.tolist(), [item.names[0] for item in objects]).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
