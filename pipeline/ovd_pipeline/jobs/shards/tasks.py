"""The tasks of a run, in order. Each stage's module is imported only in the workers that build it."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from ovd_manifests.classes import ClassRecord
from ovd_pipeline.captioning.files import is_served
from ovd_pipeline.datasets.plan import Plan
from ovd_pipeline.engine.ledger import Ledger
from ovd_pipeline.engine.resources import ONE_CORE, Needs
from ovd_pipeline.engine.task import Task, build_stage, unit_sizes
from ovd_pipeline.jobs.shards.context import Context


def tasks_of(context: Context, plan: Plan) -> list[Task]:
    shards = shard_task(context)
    if context.with_captions:
        shards.reads = caption_task(context), context.caption_units_of
    elif context.spec.format == "webdataset":
        shards.reads = _archive_task(context, plan)
    prompts = prompt_task(context.ledger, plan.classes, context.spec.mean_prompt)
    return [shards.reads[0], shards, prompts] if shards.reads else [shards, prompts]


def _archive_task(context: Context, plan: Plan) -> tuple[Task, Callable[[int], range]]:
    """Each tar file is searched once, and not by every worker that takes images from it."""
    archives = list(dict.fromkeys(file.name for file in plan.files))
    numbers = {archive: number for number, archive in enumerate(archives)}
    of_shards = [
        range(numbers[plan.files[start].name], numbers[plan.files[stop - 1].name] + 1)
        for start, stop in pairwise(context.shard_starts)
    ]
    module = "ovd_pipeline.jobs.shards.stages.archives"
    build = partial(build_stage, module, "ArchiveStage", context, archives)
    task = Task("archives", "files", [1] * len(archives), build, context.ledger, needs=ONE_CORE)
    return task, of_shards.__getitem__


def caption_task(context: Context) -> Task:
    sizes = unit_sizes(int(context.images.first_objects[-1]), context.unit_objects)
    build = partial(build_stage, "ovd_pipeline.jobs.shards.stages.captions", "CaptionStage", context)
    probe = partial(context.probe, context.images_to_caption)
    has_model = context.spec.selects or not is_served(context.spec.captioner)
    return Task("captions", "objects", sizes, build, context.ledger, probe, Needs(gpu=has_model))


def shard_task(context: Context) -> Task:
    build = partial(build_stage, "ovd_pipeline.jobs.shards.stages.shards", "ShardStage", context)
    sizes = np.diff(context.shard_starts).tolist()
    return Task(
        "shards", "images", sizes, build, context.ledger, partial(context.probe, context.images_to_shard)
    )


def prompt_task(ledger: Ledger, classes: list[ClassRecord], mean_prompt: bool) -> Task:
    build = partial(
        build_stage,
        "ovd_pipeline.jobs.shards.stages.prompts",
        "PromptStage",
        ledger,
        [c.name for c in classes],
        mean_prompt,
    )
    return Task(
        "prompts", "classes", unit_sizes(len(classes), ledger.claim.units["classes"]) or [0], build, ledger
    )
