"""ovd-pipeline captions and shards."""

import re
from typing import Annotated

import typer
from typer import Option

from ovd_manifests.cli import DryRun, Overrides
from ovd_manifests.errors import UserError
from ovd_pipeline.cli.options import (
    Address,
    Data,
    Dataset,
    Images,
    Limit,
    Nodes,
    Out,
    Split,
    Workers,
    load_dataset_spec,
)

PART_DONE = 3  # the exit status of a part that finished before the others

Part = Annotated[str, Option(metavar="I/N", help="Do one share of the work, for job arrays; from 1.")]
CaptionsFrom = Annotated[str | None, Option(metavar="OUT", help="Reuse another output's captions.")]


def make_shards(
    context: typer.Context,
    dataset: Dataset = "demo",
    data: Data = "data",
    out: Out = None,
    images: Images = None,
    split: Split = None,
    limit: Limit = None,
    overrides: Overrides = None,
    captions_from: CaptionsFrom = None,
    workers: Workers = None,
    address: Address = None,
    nodes: Nodes = 0,
    part: Part = "1/1",
    dry_run: DryRun = False,
) -> None:
    from ovd_manifests.store import Store
    from ovd_pipeline.engine.runner import Runner
    from ovd_pipeline.jobs.shards.job import check_job, run_job
    from ovd_pipeline.reports.summary import summarise

    share = _parse_part(part)
    spec, name = load_dataset_spec(dataset, data, overrides, images=images, split=split, limit=limit)
    store = Store(out or f"out/{name}")
    source = Store(captions_from) if captions_from else None
    with_captions = context.info_name == "captions"
    if dry_run:
        from ovd_pipeline.jobs.shards.dry_run import Rehearsal, forecast_job

        if address not in (None, "local") or share != (1, 1):
            raise UserError("--dry-run times this machine alone: leave out --address and --part")
        with Rehearsal(workers, spec.threads, spec.workers_per_gpu) as rehearsal:
            print(forecast_job(check_job(spec, store, with_captions, source), rehearsal))
        return
    with Runner(address, workers, spec.threads, nodes, spec.workers_per_gpu) as runner:
        manifest = run_job(spec, store, runner, with_captions, source, share)
    if manifest is None:
        print(f"part {part} is done; the last part, or a rerun without --part, completes {store.show()}")
        raise typer.Exit(PART_DONE)
    print(summarise(store, manifest))


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--part takes I/N with I from 1 to N, not '{text}'")
    return int(match[1]), int(match[2])
