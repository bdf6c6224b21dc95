"""Average precision by each benchmark's rules, and results.json."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import hotcoco
import msgspec
import numpy as np

from ovd_manifests.classes import ClassRecord
from ovd_manifests.records import ImageRecord
from ovd_trainer.data.masks import fully_masked, object_rle
from ovd_trainer.inference.finding import Found

Figures = dict[str, float | None]  # None where there is no ground truth to score
BOX_DECIMALS = 2
SCORE_DECIMALS = 6


class Outcome(NamedTuple):
    record: ImageRecord
    found: Found  # its queries are rows of the classes
    top_hits: Sequence[bool] = ()  # FG-OVD: for each true text, whether the best detection was right


def score(
    outcomes: Sequence[Outcome], classes: Sequence[ClassRecord], benchmark: str | None
) -> dict[str, Any]:
    """The contents of metrics.json. These are the figures that the official tools give for results.json."""
    # Equal scores rank in the order of their images' ids. Ids themselves may be anything, so rows stand in.
    ids = source_ids([outcome.record.id for outcome in outcomes])
    outcomes = [outcomes[row] for row in sorted(range(len(ids)), key=ids.__getitem__)]
    figures, listed = _score_kind(outcomes, classes, benchmark, "bbox")
    if benchmark == "fg_ovd":
        figures["top1"] = float(np.mean([hit for outcome in outcomes for hit in outcome.top_hits] or [False]))
    metrics: dict[str, Any] = {"bbox": figures, "per_class": listed}
    masked = [each for each in outcomes if each.found.masks is not None and fully_masked(each.record)]
    if any(each.record.objects for each in masked):
        metrics |= {"segm": _score_kind(masked, classes, benchmark, "segm")[0], "segm_images": len(masked)}
    return metrics


def _score_kind(
    outcomes: Sequence[Outcome], classes: Sequence[ClassRecord], benchmark: str | None, kind: str
) -> tuple[Figures, list[dict[str, Any]]]:
    """The summary and each class's figures, for boxes (`bbox`) or masks (`segm`)."""
    truth = hotcoco.COCO(_ground_truth([outcome.record for outcome in outcomes], classes, kind == "segm"))
    results = _mask_rows(outcomes) if kind == "segm" else _box_rows(outcomes)
    evaluation = hotcoco.COCOeval(truth, truth.load_res(results), kind, benchmark == "lvis")
    scored = list(range(len(classes)))
    if benchmark != "lvis":  # the precision table takes 100 kB a class, so leave out those with no truth
        objects = (item for outcome in outcomes for item in outcome.record.objects)
        scored = sorted({row for item in objects for row in item.classes}) or scored
        evaluation.params.cat_ids = [row + 1 for row in scored]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summary_lines()  # computes the summary, as summarize() does, without printing it
    figures: Figures = {
        name: None if value < 0 else value for name, value in evaluation.get_results().items()
    }

    assert evaluation.eval is not None
    precision = np.asarray(evaluation.eval["precision"])[:, :, :, 0, -1]  # all areas, most detections
    per_class = {
        scored[at]: {"AP": float(precision[..., at].mean()), "AP50": float(precision[0, :, at].mean())}
        for at in np.flatnonzero(precision[0, 0] >= 0).tolist()
    }
    if benchmark != "lvis" and any(each.novel for each in classes):
        for group, novel in (("novel", True), ("base", False)):
            members = [own["AP50"] for row, own in per_class.items() if classes[row].novel == novel]
            figures[f"AP50_{group}"] = float(np.mean(members)) if members else None
    listed = [{"id": classes[row].id, "name": classes[row].name, **own} for row, own in per_class.items()]
    return figures, listed


def _box_rows(outcomes: Sequence[Outcome]) -> np.ndarray:
    rows = [
        np.column_stack([np.full(len(found.scores), image), *_rounded(found), found.queries + 1])
        for image, (_, found, _) in enumerate(outcomes, 1)
    ]
    return np.concatenate(rows)


def _mask_rows(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """With no boxes, so that a detection's size is its mask's."""
    return [
        {"image_id": image, "category_id": query + 1, "segmentation": mask, "score": value}
        for image, (_, found, _) in enumerate(outcomes, 1)
        for query, mask, value in zip(
            found.queries.tolist(), found.masks or (), _rounded(found)[1].tolist(), strict=True
        )
    ]


def results_json(outcomes: Sequence[Outcome], classes: Sequence[ClassRecord]) -> Iterator[bytes]:
    """COCO's results format, an image at a time, since LVIS has six million detections."""
    class_ids = source_ids([each.id for each in classes])
    separator = b""
    yield b"["
    for image_id, (_, found, _) in zip(
        source_ids([each.record.id for each in outcomes]), outcomes, strict=True
    ):
        boxes, scores = _rounded(found)
        rows = [
            {"image_id": image_id, "category_id": class_ids[query], "bbox": box, "score": value}
            for query, box, value in zip(found.queries.tolist(), boxes.tolist(), scores.tolist(), strict=True)
        ]
        for row, mask in zip(rows, found.masks or (), strict=False):
            row["segmentation"] = mask
        if rows:
            yield separator + msgspec.json.encode(rows)[1:-1]
            separator = b",\n"
    yield b"]\n"


def source_ids(ids: Sequence[str]) -> Sequence[Any]:
    """Integers again, if that is what all of them were."""
    return list(map(int, ids)) if all(re.fullmatch(r"0|-?[1-9][0-9]*", each) for each in ids) else ids


def _rounded(found: Found) -> tuple[np.ndarray, np.ndarray]:
    return found.boxes.astype(float).round(BOX_DECIMALS), found.scores.astype(float).round(SCORE_DECIMALS)


def _ground_truth(
    records: Sequence[ImageRecord], classes: Sequence[ClassRecord], masks: bool
) -> dict[str, Any]:
    images = [
        {
            "id": image,
            "width": record.width,
            "height": record.height,
            "neg_category_ids": [row + 1 for row in record.negative_classes],
            "not_exhaustive_category_ids": [row + 1 for row in record.not_exhaustive_classes],
        }
        for image, record in enumerate(records, 1)
    ]
    annotations = [
        {
            "image_id": image,
            "category_id": row + 1,
            "bbox": list(item.bbox),
            "area": item.bbox[2] * item.bbox[3] if item.area is None else item.area,
            "iscrowd": int(item.crowd or item.difficult),
        }
        | ({"segmentation": object_rle(item, record)} if masks else {})
        for image, record in enumerate(records, 1)
        for item in record.objects
        for row in dict.fromkeys(item.classes)
    ]
    for number, annotation in enumerate(annotations, 1):
        annotation["id"] = number
    categories = [
        {"id": row, "name": str(row)} | ({"frequency": each.frequency} if each.frequency else {})
        for row, each in enumerate(classes, 1)
    ]
    return {"images": images, "annotations": annotations, "categories": categories}
