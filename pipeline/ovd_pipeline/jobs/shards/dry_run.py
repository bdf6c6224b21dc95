"""--dry-run: the real stages on a sample of the images, in a temporary folder, scaled up to the whole."""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from ovd_manifests.errors import UserError
from ovd_manifests.forecast import check_writable, disk_line, duration, in_bytes, peak_memory
from ovd_manifests.manifest import MANIFEST
from ovd_manifests.ownership.claims import WORK
from ovd_manifests.store import Store
from ovd_pipeline.datasets.plan import Plan
from ovd_pipeline.engine.ledger import Ledger
from ovd_pipeline.engine.runner import Runner
from ovd_pipeline.engine.task import Task, what_ran
from ovd_pipeline.jobs.shards.class_means import references_of
from ovd_pipeline.jobs.shards.job import Job
from ovd_pipeline.reports.summary import ran_lines, skip_lines

UNITS_EACH = 3  # for each worker, so that the median leaves out the first, which warms it up
SHARD_IMAGES = 40  # without captions
CLASSES_EACH_THREAD = 64


class Rehearsal(Runner):
    """Remembers its tasks, and embeds only the first few classes."""

    def __init__(self, workers: int | None = None, threads: int | None = None, per_gpu: int = 1) -> None:
        super().__init__(workers=workers, threads=threads, per_gpu=per_gpu)
        self.tasks: list[Task] = []

    def workers_for(self, task: Task | None = None) -> int:
        room = (self.hardware_for(task.needs) if task else self.hardware).workers
        return min(self.workers or room, room)

    def run(self, task: Task, units: Sequence[int]) -> None:
        self.tasks.append(task)
        super().run(task, units[: UNITS_EACH * self.workers_for(task)] if task.noun == "classes" else units)


def forecast_job(job: Job, runner: Rehearsal) -> str:
    check_writable(job.out)
    plan = job.plan
    lines = [f"images: {len(plan.files):,}, objects: {plan.objects:,}, classes: {len(plan.classes):,}"]
    lines += skip_lines((skip.object_id is None, skip.reason) for skip in plan.skips)
    if job.earlier:
        state = "is finished" if job.out.exists(MANIFEST) else "has begun"
        lines.append(f"this run {state} in {job.out.show()}; the figures below are for all of it")
    with tempfile.TemporaryDirectory(prefix="ovd-dry-run-") as folder:
        sample = _rehearse(job, runner, Store(folder))
        lines += _forecast(job, sample, runner)
    return "\n  ".join([f"dry run for {job.out.show()}; nothing was written", *lines])


def _rehearse(job: Job, runner: Rehearsal, scratch: Store) -> Plan:
    claim = job.new_claim(runner)
    units = UNITS_EACH * runner.workers_for()
    if job.with_captions:
        sample = _sample(job, objects=units * claim.units["objects"])
    else:
        sample = _sample(job, images=units * SHARD_IMAGES)
    claim.units["shard_images"] = -(-len(sample.files) // units)
    claim.units["classes"] = min(claim.units["classes"], CLASSES_EACH_THREAD * runner.hardware.threads)
    trial = replace(job, plan=sample, out=scratch, captions_from=None)
    trial.run_tasks(Ledger(scratch, claim), runner)
    return sample


def _sample(job: Job, objects: int = 0, images: int = 0) -> Plan:
    """Images until there are so many of them and of their objects: at random, or the first in tar files."""
    plan = job.plan
    order = np.arange(len(plan.files))
    if job.spec.format != "webdataset":
        np.random.default_rng(0).shuffle(order)
    counts = np.diff(plan.first_objects)
    enough = max(images, int(np.searchsorted(counts[order].cumsum(), objects)) + 1)
    chosen = np.sort(order[:enough])
    return replace(
        plan,
        records=[plan.records[number] for number in chosen],
        files=[plan.files[number] for number in chosen],
        first_objects=[0, *accumulate(counts[chosen].tolist())],
    )


def _forecast(job: Job, sample: Plan, runner: Rehearsal) -> list[str]:
    receipts = {task.name: task.receipts() for task in runner.tasks}
    skips = [skip for receipt in receipts["shards"] for skip in receipt.skips]
    if not any(receipt.counts.get("images") for receipt in receipts["shards"]):
        reasons = ", ".join(sorted({skip.reason for skip in skips}))
        raise UserError(f"none of the {len(sample.files):,} images that were tried could be used: {reasons}")
    lines = [f"tried: {len(sample.files):,} images with {sample.objects:,} objects"]
    lines += [f"of those, {line}" for line in skip_lines((s.object_id is None, s.reason) for s in skips)]
    seconds = job.plan_seconds
    stored = 0.0
    for task in runner.tasks:
        done = task.ledger.receipts(task.name)
        if not (tried := sum(task.sizes[unit] for unit in done)):
            continue
        total = _total(job, sample, task)
        files = [(name, info.size) for receipt in done.values() for name, info in receipt.files.items()]
        is_kept = task.noun == "classes" or not any(name.startswith(WORK) for name, _ in files)
        stored += sum(size for _, size in files) * total / tried if is_kept else 0
        if job.source and (task.name == "references" or (task.name == "captions" and not job.asks_anew)):
            continue
        each = statistics.median(done[unit].seconds / task.sizes[unit] for unit in done)
        workers = runner.workers_for(task)
        seconds += each * total / workers
        lines.append(
            f"{task.name}: {1 / each:,.1f} {task.noun}/s on each of {workers} workers: "
            f"{duration(each * total / workers)} for {total:,}"
        )
    everything = [receipt for each in receipts.values() for receipt in each]
    memory = f"memory: {in_bytes(max(r.memory for r in everything))} for each worker"
    if on_gpu := max(receipt.gpu_memory for receipt in everything):
        memory += f" and {in_bytes(on_gpu)} on its GPU"
    return [
        *lines,
        *ran_lines(what_ran(receipts)),
        f"time: {duration(seconds)} on this machine, once the workers have started",
        f"{memory}; {in_bytes(peak_memory())} for the driver",
        disk_line(stored, job.out),
    ]


def _total(job: Job, sample: Plan, task: Task) -> int:
    """How much of what this task counts the whole run has."""
    plan = job.plan
    if task.name == "references":
        return len(references_of(plan, job.spec.seed)[1])
    totals = {"objects": plan.objects, "images": len(plan.files), "classes": len(plan.classes)}
    return totals.get(task.noun, round(sum(task.sizes) * len(plan.files) / len(sample.files)))
