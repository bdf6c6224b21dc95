"""The last step of a run: gather the units' receipts into the tables, the prompt arrays and the manifest."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ovd_manifests.arrays import join_arrays
from ovd_manifests.classes import CLASSES, MEAN_PROMPTS, PROMPTS, write_classes
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import Manifest
from ovd_manifests.ownership.claims import WORK, finish
from ovd_manifests.shards import LAYOUT
from ovd_manifests.skipped import SKIPPED, write_skipped
from ovd_pipeline.datasets.losses import require_objects
from ovd_pipeline.datasets.plan import Plan
from ovd_pipeline.engine.ledger import Ledger
from ovd_pipeline.engine.task import Task, all_receipts, what_ran


def finish_output(
    ledger: Ledger, tasks: Sequence[Task], plan: Plan, settings: dict[str, Any], plan_seconds: float
) -> Manifest:
    out = ledger.out
    claim = ledger.claim
    by_task = {task.name: all_receipts(task) for task in tasks}
    receipts = [receipt for each in by_task.values() for receipt in each]

    counts = Counter(input_images=plan.input_images, input_objects=plan.input_objects)
    skips = list(plan.skips)
    for receipt in receipts:
        counts.update(receipt.counts)
        skips += receipt.skips
        for row, (objects, images) in receipt.class_counts.items():
            plan.classes[row].object_count += objects
            plan.classes[row].image_count += images
    counts["skipped_images"] = sum(skip.object_id is None for skip in skips)
    counts["skipped_objects"] = len(skips) - counts["skipped_images"]
    counts["classes"] = len(plan.classes)
    if not counts["images"]:
        reasons = ", ".join(sorted({skip.reason for skip in skips if skip.object_id is None}))
        raise UserError(f"none of the {plan.input_images:,} images could be used: {reasons}")
    if plan.objects:
        require_objects(skips, counts["objects"], settings["max_lost"])

    written = {name: info for receipt in receipts for name, info in receipt.files.items()}
    files = {name: info for name, info in written.items() if not name.startswith(f"{WORK}/")}
    files |= {SKIPPED: write_skipped(out, skips), CLASSES: write_classes(out, plan.classes)}
    for array in (PROMPTS, MEAN_PROMPTS):
        if parts := [name for name in written if name.endswith(f"/{array}")]:
            files[array] = join_arrays(out, parts, array, len(plan.classes))
    seconds = {"plan": plan_seconds} | {name: sum(r.seconds for r in each) for name, each in by_task.items()}
    manifest = Manifest(
        kind="shards",
        settings=settings,
        models=claim.models,
        inputs=claim.inputs,
        units=claim.units,
        counts=dict(sorted(counts.items())),
        seconds={name: round(value, 2) for name, value in seconds.items()},
        files=files,
        ran=what_ran(by_task),
        shards={name: receipt.counts["images"] for receipt in by_task["shards"] for name in receipt.files},
        benchmark=settings.get("benchmark"),
    )
    finish(out, LAYOUT, manifest)
    return manifest
