"""The objectness of proposals on base objects, novel objects and background, and each group's recall."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torchvision.ops import box_convert, box_iou

from ovd_manifests.classes import ClassRecord
from ovd_manifests.manifest import json_bytes
from ovd_manifests.ownership.results import Results
from ovd_manifests.records import ImageRecord
from ovd_trainer.evaluation.evaluator import Evaluator
from ovd_trainer.evaluation.files import OBJECTNESS, OBJECTNESS_PLOT
from ovd_trainer.models.base import DetectionModel, Proposals, mixed_precision

COLOURS = {"base": "#0072b2", "novel": "#d55e00", "background": "#777777"}
OBJECT_IOU = 0.5
BACKGROUND_IOU = 0.3
BINS = 20
TOP = 100


class Tally:
    """Sums over images, for the groups in the order of `COLOURS`."""

    def __init__(self) -> None:
        self.histograms = np.zeros((3, BINS), np.int64)
        self.score_sums = np.zeros(3)
        self.objects = np.zeros((2, 3), np.int64)  # in all, found among the top proposals, and among any
        self.between = 0  # proposals in no group

    def add(self, proposals: Proposals, record: ImageRecord, classes: Sequence[ClassRecord]) -> None:
        """The proposals are in the record's pixels."""
        truth = box_convert(
            torch.tensor([item.bbox for item in record.objects]).reshape(-1, 4), "xywh", "xyxy"
        )
        overlaps = box_iou(proposals.boxes, truth.float()).nan_to_num().numpy()
        scores = proposals.scores.numpy()
        counted = np.array([not (item.crowd or item.difficult) for item in record.objects], bool)
        novel = np.array([classes[item.classes[0]].novel for item in record.objects], bool)
        groups = [overlaps[:, counted & ~novel], overlaps[:, counted & novel]]
        base_iou, novel_iou = (each.max(axis=1, initial=0) for each in groups)
        members = [
            (base_iou >= OBJECT_IOU) & (base_iou >= novel_iou),
            (novel_iou >= OBJECT_IOU) & (novel_iou > base_iou),
            overlaps.max(axis=1, initial=0) < BACKGROUND_IOU,
        ]
        self.histograms += [np.histogram(scores[each], BINS, (0, 1))[0] for each in members]
        self.score_sums += [scores[each].sum() for each in members]
        self.between += len(scores) - int(np.sum(members))
        for row, hits in zip(self.objects, (each >= OBJECT_IOU for each in groups), strict=True):
            row += hits.shape[1], hits[:TOP].any(axis=0).sum(), hits.any(axis=0).sum()


def summarise(tallies: Sequence[Tally]) -> dict[str, Any]:
    histograms, score_sums, objects, between = (
        np.sum([getattr(each, name) for each in tallies], axis=0).tolist()
        for name in ("histograms", "score_sums", "objects", "between")
    )
    figures: dict[str, Any] = {
        name: {"proposals": sum(bins), "mean_objectness": _ratio(total, sum(bins)), "histogram": bins}
        for name, bins, total in zip(COLOURS, histograms, score_sums, strict=True)
    }
    for name, (count, in_top, in_any) in zip(COLOURS, objects, strict=False):
        figures[name] |= {
            "objects": count,
            f"recall_at_{TOP}": _ratio(in_top, count),
            "recall": _ratio(in_any, count),
        }
    return figures | {"proposals_in_no_group": between}


def report_objectness(evaluator: Evaluator, model: DetectionModel, out: Results) -> None:
    figures = summarise(evaluator.ranks.gather(lambda: _tally(evaluator, model)))
    evaluator.ranks.say("\n".join(_legend(name, figures[name]) for name in COLOURS))
    if evaluator.ranks.is_first:
        out.write(OBJECTNESS, json_bytes(figures))
        out.write(OBJECTNESS_PLOT, _plot(figures))


@torch.no_grad()
def _tally(evaluator: Evaluator, model: DetectionModel) -> Tally:
    tally = Tally()
    device = evaluator.ranks.device
    for images, records, _ in evaluator.batches():
        with mixed_precision(device, evaluator.recipe.run):
            found = model.eval().propose(images.to(device), evaluator.texts)
        for (boxes, scores), size, record in zip(found, images.sizes, records, strict=True):
            scale = (torch.tensor([record.width, record.height]) / size).repeat(2)
            tally.add(Proposals(boxes.cpu() * scale, scores.float().cpu()), record, evaluator.shards.classes)
    return tally


def _ratio(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def _legend(name: str, group: dict[str, Any]) -> str:
    parts = [f"{name}: {group['proposals']:,} proposals"]
    if group["proposals"]:
        parts.append(f"mean objectness {group['mean_objectness']:.2f}")
    if group.get("objects"):
        parts.append(f"{group[f'recall_at_{TOP}']:.0%} of {group['objects']:,} objects in the top {TOP}")
    return ", ".join(parts)


def _plot(figures: dict[str, Any]) -> bytes:
    """Each group's share of its proposals in each bin."""
    picture = Image.new("RGB", (900, 560), "white")
    left, top, right, bottom = (70, 130, 870, 490)
    draw = ImageDraw.Draw(picture)
    draw.font = ImageFont.load_default(size=17)
    shares = {
        name: np.divide(figures[name]["histogram"], figures[name]["proposals"] or 1) for name in COLOURS
    }
    most = max(np.ceil(20 * np.max(list(shares.values()))) / 20, 0.05)
    for tick in np.linspace(0, 1, 6):
        height = bottom + tick * (top - bottom)
        draw.line((left, height, right, height), "#dddddd")
        draw.text((left - 8, height), f"{tick * most:.0%}", "black", anchor="rm")
        draw.text((left + tick * (right - left), bottom + 8), f"{tick:.1f}", "black", anchor="mt")
    draw.text(((left + right) / 2, bottom + 38), "objectness", "black", anchor="mt")
    draw.text((left - 50, top - 35), "share of the group's proposals", "black")
    edges = np.linspace(left, right, BINS + 1).repeat(2)[1:-1]
    for row, (name, colour) in enumerate(COLOURS.items()):
        draw.text((left - 50, 12 + 24 * row), _legend(name, figures[name]), colour)
        heights = bottom + (shares[name] / most).repeat(2) * (top - bottom)
        if figures[name]["proposals"]:
            draw.line(list(zip(edges, heights, strict=True)), colour, width=3)
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()
