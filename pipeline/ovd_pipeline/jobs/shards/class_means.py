"""What each class's crops look like to CLIP on average, for `select=clip` to contrast each crop with."""

from functools import partial

import numpy as np

from ovd_manifests.arrays import array_bytes, read_array
from ovd_pipeline.datasets.plan import Plan
from ovd_pipeline.engine.parts import Part, run_share
from ovd_pipeline.engine.runner import Runner
from ovd_pipeline.engine.task import Task, all_receipts, build_stage
from ovd_pipeline.jobs.shards.context import CLASS_MEANS, Context

CROPS_PER_CLASS = 8
PRIOR_CROPS = 1  # a class with few crops leans this much on the mean of all classes


def choose_references(classes: np.ndarray, seed: int) -> np.ndarray:
    """Given each object's class, the sorted numbers of a few random objects of each."""
    shuffled = np.random.default_rng(seed).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    place = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return np.sort(by_class[place < CROPS_PER_CLASS])


def references_of(plan: Plan, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each object's class, and the numbers of the objects that stand for their classes."""
    records = (plan.image(number).record for number in range(len(plan.files)))
    captioned = (item for record in records for item in record.objects if not item.crowd)
    classes = np.fromiter((item.classes[0] for item in captioned), np.int64)
    return classes, choose_references(classes, seed)


def store_class_means(context: Context, plan: Plan, runner: Runner, part: Part) -> None:
    ledger = context.ledger
    name = context.ledger.scratch(CLASS_MEANS)
    if ledger.out.exists(name):
        return
    classes, references = references_of(plan, context.spec.seed)
    size = 4 * context.unit_objects
    units = [references[start : start + size] for start in range(0, len(references), size)]
    build = partial(
        build_stage, "ovd_pipeline.jobs.shards.stages.references", "ReferenceStage", context, units
    )
    probe = partial(context.probe, lambda unit: context.images_holding(units[unit].tolist()))
    task = Task("references", "crops", [len(unit) for unit in units], build, ledger, probe)
    run_share(runner, [task], part)
    runner.run(task, task.unfinished())  # every part needs them all, and none waits for another

    arrays = [read_array(ledger.out, file) for receipt in all_receipts(task) for file in receipt.files]
    sums = np.zeros((len(plan.classes), arrays[0].shape[1]), np.float32)
    counts = np.zeros((len(plan.classes), 1))
    for unit, embeddings in zip(units, arrays, strict=True):
        np.add.at(sums, classes[unit], embeddings)
        np.add.at(counts, classes[unit], embeddings.any(axis=1, keepdims=True))
    overall = sums.sum(axis=0) / max(1, counts.sum())
    ledger.write(
        name, array_bytes(((sums + PRIOR_CROPS * overall) / (counts + PRIOR_CROPS)).astype(np.float16))
    )
