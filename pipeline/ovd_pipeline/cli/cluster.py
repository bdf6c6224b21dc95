"""ovd-pipeline fetch and node, which get a cluster ready."""

import typer

from ovd_manifests.cli import Overrides
from ovd_pipeline.cli.options import Dataset


def fetch(dataset: Dataset = "demo", overrides: Overrides = None) -> None:
    """Cache a job's models, for nodes with no internet."""
    from ovd_pipeline.datasets.spec import load_spec
    from ovd_pipeline.engine.models import fetch_model

    spec = load_spec(dataset, overrides=overrides or ())
    for role in ("captioner", "text_encoder"):
        model = fetch_model(role, getattr(spec, role))
        print(f"{role}: {model.name} at {model.revision[:12]} is here")


def node(context: typer.Context) -> None:
    """Run a cluster's node. Takes the options of `ray start`: --head, or --address HOST:PORT."""
    from ovd_pipeline.engine.runner import run_node

    raise typer.Exit(run_node(context.args))
