"""The main job, from a dataset to a finished output. Running it again continues it."""

import time
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from ovd_manifests.captions import CAPTIONS, captions_name
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import MANIFEST, Manifest, ModelRef, predates_descriptions, read_manifest
from ovd_manifests.ownership.claims import Claim, earlier_claim, finished_manifest, stake
from ovd_manifests.privacy import is_local_path
from ovd_manifests.shards import LAYOUT
from ovd_manifests.store import Store
from ovd_pipeline.datasets.plan import Plan, make_plan
from ovd_pipeline.datasets.spec import Spec
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.models import fetch_model
from ovd_pipeline.engine.parts import WHOLE, Part, run_share
from ovd_pipeline.engine.repair import reopen_damaged
from ovd_pipeline.engine.runner import Runner
from ovd_pipeline.engine.task import Task
from ovd_pipeline.jobs.shards import claims
from ovd_pipeline.jobs.shards.class_means import store_class_means
from ovd_pipeline.jobs.shards.context import Context
from ovd_pipeline.jobs.shards.finish import finish_output
from ovd_pipeline.jobs.shards.repair import salvage_captions
from ovd_pipeline.jobs.shards.stored_plan import StoredImages, write_images
from ovd_pipeline.jobs.shards.tasks import tasks_of


@dataclass
class Job:
    """A run whose inputs have been checked, and which has written nothing yet."""

    spec: Spec
    out: Store
    with_captions: bool
    captions_from: Store | None
    plan: Plan
    plan_seconds: float
    settings: dict[str, Any]
    inputs: dict[str, str]
    earlier: Claim | None  # of this same run, if it has begun

    @cached_property
    def source(self) -> Manifest | None:
        """Of the output whose captions are reused."""
        if self.captions_from is None:
            return None
        source = read_manifest(self.captions_from, "shards")
        inputs = self.inputs
        if predates_descriptions(source.settings) and source.inputs != inputs:
            inputs = make_plan(self.spec, self.with_captions, keep_crowds=False).fingerprints()
        claims.check_same_captions(source, self.settings, inputs, self.captions_from)
        return source

    @property
    def asks_anew(self) -> bool:
        """Whether the reused captions came with other questions than this run's, or with none."""
        if self.source is None:
            return False
        return self.source.settings.get("questions", []) != self.settings.get("questions", [])

    def new_claim(self, runner: Runner) -> Claim:
        spec = self.spec
        source = self.source
        models = {"text_encoder": fetch_model("text_encoder", spec.text_encoder)}
        if self.with_captions:
            models["captioner"] = (
                source.models["captioner"] if source else fetch_model("captioner", spec.captioner)
            )
        units = claims.choose_units(spec, self.plan, self.with_captions, runner.hardware)
        if source:
            units["objects"] = source.units["objects"]
        return Claim(claims.binding_settings(self.settings), self.inputs, models, units)

    def run_tasks(self, ledger: Ledger, runner: Runner, part: Part = WHOLE) -> list[Task] | None:
        """The finished tasks, or None if other parts have yet to do their units."""
        spec = self.spec
        models = ledger.claim.models
        fetch_model("text_encoder", spec.text_encoder, models["text_encoder"])
        context = _store_plan(spec, self.plan, self.with_captions, ledger)
        context.to_describe = self.captions_from if self.asks_anew else None
        reopen_damaged(self.out, partial(salvage_captions, context))
        tasks = tasks_of(context, self.plan)
        if self.with_captions:
            _adopt_captions(tasks[0], self.source, self.captions_from, copy=not self.asks_anew)
        if self.with_captions and tasks[0].unfinished():
            fetch_model("captioner", spec.captioner, models["captioner"])
            if spec.selects and not self.asks_anew:
                store_class_means(context, self.plan, runner, part)
        return tasks if run_share(runner, tasks, part) else None


def check_job(spec: Spec, out: Store, with_captions: bool, captions_from: Store | None = None) -> Job:
    if with_captions and spec.has_image_captions:
        raise UserError(f"{spec.annotations} has no boxes to caption: use `shards` for an image-caption set")
    start = time.monotonic()
    spec = claims.as_first_run(spec, out)
    earlier = earlier_claim(out, "shards", LAYOUT)
    is_old = earlier is not None and predates_descriptions(earlier.settings)
    spec = claims.as_before_descriptions(spec) if is_old else spec
    plan = make_plan(spec, with_captions, keep_crowds=not is_old)
    spec = msgspec.structs.replace(spec, benchmark=plan.benchmark)
    if with_captions and plan.classes and all(record.name.isdigit() for record in plan.classes):
        raise UserError(
            "the classes are only numbers, which cannot be captioned: name them under `names:` in a "
            f"manifest, or with --set names.{plan.classes[0].source_name}=PHRASE"
        )
    settings = claims.run_settings(spec, with_captions) | {"split_from": plan.split_from}
    inputs = plan.fingerprints()
    seconds = time.monotonic() - start
    if earlier:
        claims.check_same_run(out, earlier, settings, inputs)
        if is_old:  # so that its manifest, if it is written again, still tells how it was made
            settings = claims.without_later_settings(settings)
        earlier.settings = claims.binding_settings(earlier.settings)
    return Job(spec, out, with_captions, captions_from, plan, seconds, settings, inputs, earlier)


def run_job(
    spec: Spec,
    out: Store,
    runner: Runner,
    with_captions: bool,
    captions_from: Store | None = None,
    part: tuple[int, int] = WHOLE,
) -> Manifest | None:
    """The output's manifest, or None if this part is done and others are not."""
    job = check_job(spec, out, with_captions, captions_from)
    if manifest := finished_manifest(out, LAYOUT):
        return manifest
    earlier = job.earlier
    if earlier and out.exists(MANIFEST):  # it may come from a machine that has its models elsewhere
        earlier.models = {role: _same_model_here(role, model, spec) for role, model in earlier.models.items()}
    ledger = Ledger(out, earlier or job.new_claim(runner))
    stake(out, ledger.claim)
    try:
        tasks = job.run_tasks(ledger, runner, Part(*part))
        return finish_output(ledger, tasks, job.plan, job.settings, job.plan_seconds) if tasks else None
    except (UserError, OSError):
        if manifest := finished_manifest(out, LAYOUT):  # a twin finished, and cleared the work folder
            return manifest
        raise


def _same_model_here(role: str, model: ModelRef, spec: Spec) -> ModelRef:
    is_elsewhere = is_local_path(model.name) and not model.name.startswith("/")
    return fetch_model(role, getattr(spec, role), model) if is_elsewhere else model


def _store_plan(spec: Spec, plan: Plan, with_captions: bool, ledger: Ledger) -> Context:
    # Named by where the files were found, since the data may move between a run and its rerun.
    name = ledger.scratch(f"plan-{plan.locations()}.parquet")
    if not ledger.out.exists(name):
        write_images(plan, ledger.out, name)
    units = ledger.claim.units
    images = StoredImages(ledger.out, name, np.array(plan.first_objects))
    return Context(
        spec,
        with_captions,
        ledger,
        images,
        plan.shard_starts(units["shard_images"], units["shard_objects"]),
        plan.survey.framing,
    )


def _adopt_captions(task: Task, source: Manifest | None, folder: Store | None, copy: bool) -> None:
    """Count as finished the caption files that are here. Check another output's, and `copy` them or not."""
    ledger = task.ledger
    if source and source.units["objects"] != ledger.claim.units["objects"]:
        raise UserError(f"{ledger.out.show()} was begun without --captions-from: use another --out")
    unfinished = task.unfinished()
    present = ledger.out.sizes(CAPTIONS)
    for unit in unfinished:
        name = captions_name(unit)
        if name in present:
            ledger.commit(task.name, unit, Receipt({name: ledger.out.file_info(name)}))
        elif source and folder:
            if not folder.exists(name) or folder.file_info(name) != source.files.get(name):
                raise UserError(
                    f"{folder.show(name)} is missing or damaged, so its captions cannot be reused"
                )
            if copy:
                ledger.commit(task.name, unit, Receipt(ledger.write(name, folder.read(name))))
