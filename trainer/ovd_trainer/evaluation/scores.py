"""From what was found to metrics.json and results.json."""

from typing import Any, NamedTuple

from ovd_manifests.manifest import json_bytes, predates_descriptions
from ovd_manifests.ownership.results import Results
from ovd_trainer.calibration import Calibration
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.evaluation.evaluator import Scan
from ovd_trainer.evaluation.files import METRICS, RESULTS
from ovd_trainer.evaluation.metrics import Figures, results_json, score
from ovd_trainer.evaluation.review import Review, review
from ovd_trainer.inference.rule import build_rule
from ovd_trainer.models.base import DetectionModel


class Scores(NamedTuple):
    metrics: dict[str, Any]  # the contents of metrics.json
    review: Review
    notes: list[str]  # on why the figures may mislead

    def figures(self) -> dict[str, float]:
        """By their names in TensorBoard."""
        return {
            f"{kind}/{name}": value
            for kind in ("bbox", "segm", "detect")
            for name, value in self.metrics.get(kind, {}).items()
            if value is not None
        }

    def summary(self) -> str:
        lines = [_headline(self.metrics["bbox"])]
        if masks := self.metrics.get("segm"):
            lines.append(
                f"Masks, on the {self.metrics['segm_images']} images that have them: {_headline(masks)}"
            )
        return "\n".join([*lines, *self.notes])


def score_scan(
    scan: Scan, shards: ShardSet, model: DetectionModel, calibration: Calibration, out: Results
) -> Scores:
    """AP is of all that was found. Precision and recall are of what `detect` would report."""
    classes = shards.classes
    benchmark = shards.manifest.benchmark
    rule = build_rule(model, [each.name for each in classes], calibration)
    reviewed = review(scan.outcomes, rule, benchmark)
    overlap = {"images": scan.seen_images, "novel_classes": scan.seen_novel_classes}
    metrics: dict[str, Any] = {"benchmark": benchmark, "images": len(scan.outcomes), "overlap": overlap}
    metrics |= score(scan.outcomes, classes, benchmark) | {"detect": reviewed.figures()}
    by_id = dict(zip((each.id for each in classes), reviewed.class_figures(), strict=True))
    metrics["per_class"] = [each | by_id[each["id"]] for each in metrics["per_class"]]
    with out.create(RESULTS) as file:
        for part in results_json(scan.outcomes, classes):
            file.write(part)
    out.write(METRICS, json_bytes(metrics))
    return Scores(metrics, reviewed, _notes(scan, shards))


def _notes(scan: Scan, shards: ShardSet) -> list[str]:
    notes = []
    if scan.seen_images:
        notes.append(
            f"Not held out: {scan.seen_images} of these {len(scan.outcomes)} images were trained on."
        )
    if names := scan.seen_novel_classes:
        notes.append(f"Not novel: {len(names)} novel classes had training boxes, such as '{names[0]}'.")
    if shards.manifest.benchmark in ("coco", "ov_coco") and predates_descriptions(shards.manifest.settings):
        notes.append("Not COCO's figures: ovdkit 0.2's `captions` left out crowds. Make these shards again.")
    return notes


def _headline(figures: Figures) -> str:
    shown = {name: value for name, value in figures.items() if name.startswith(("AP", "top1"))}
    return "  ".join(f"{name} {value:.4f}" for name, value in shown.items() if value is not None)
