"""ovd-pipeline train-captioner."""

from typing import Annotated

from typer import Option

from ovd_manifests.cli import Overrides
from ovd_pipeline.cli.options import (
    Address,
    Data,
    Limit,
    Nodes,
    Workers,
)


def train_captioner(
    data: Data = "data",
    out: Annotated[str, Option(metavar="DIR", help="Where to write the model.")] = "out/captioner",
    captions_from: Annotated[
        list[str] | None, Option(metavar="OUT", help="Learn from an earlier run's captions; repeatable.")
    ] = None,
    limit: Limit = None,
    overrides: Overrides = None,
    workers: Workers = None,
    address: Address = None,
    nodes: Nodes = 0,
) -> None:
    """Train PCL's style-conditioned captioner, for --set captioner=OUT."""
    from ovd_manifests.settings import resolve
    from ovd_manifests.store import Store
    from ovd_pipeline.engine.runner import Runner
    from ovd_pipeline.jobs.captioner import job
    from ovd_pipeline.jobs.captioner.settings import StyleSettings
    from ovd_pipeline.reports.summary import summarise_captioner

    settings = resolve(StyleSettings, {"limit": limit}, overrides, "train-captioner")
    store = Store(out)
    with Runner(address, workers, nodes=nodes) as runner:
        manifest = job.embed_and_train(
            settings, data, captions_from or [], store, runner, before_training=runner.close
        )
    print(summarise_captioner(store, manifest))
