"""The tasks of a run, in order. Each stage's module is imported only in the workers that build it."""

from functools import partial

import numpy as np

from ovd_manifests.classes import ClassRecord
from ovd_pipeline.engine.ledger import Ledger
from ovd_pipeline.engine.task import Task, build_stage, unit_sizes
from ovd_pipeline.jobs.shards.context import Context


def caption_task(context: Context) -> Task:
    sizes = unit_sizes(int(context.images.first_objects[-1]), context.unit_objects)
    build = partial(build_stage, "ovd_pipeline.jobs.shards.stages.captions", "CaptionStage", context)
    return Task(
        "captions", "objects", sizes, build, context.ledger, partial(context.probe, context.images_to_caption)
    )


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
