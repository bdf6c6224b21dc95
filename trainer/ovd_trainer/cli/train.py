"""ovd-trainer train."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ovd_manifests.cli import DryRun, Overrides
from ovd_manifests.manifest import read_manifest
from ovd_manifests.store import Store
from ovd_trainer.cli.options import RecipeName, Shards, default_out
from ovd_trainer.recipe import load_recipe

STOPPED = 143  # what a shell reports for SIGTERM, which schedulers take as pre-emption


def train(
    recipe: RecipeName,
    shards: Shards,
    val_shards: Annotated[str | None, Option(metavar="DIR", help="Evaluate on these as it goes.")] = None,
    caption_shards: Annotated[
        str | None, Option(metavar="DIR", help="Image-caption shards, for alignment.")
    ] = None,
    corpus: Annotated[str | None, Option(metavar="DIR", help="A corpus, for GOAT, OCC and NCE.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="[default: out/train-RECIPE-SHARDS]")] = None,
    init: Annotated[str | None, Option(metavar="CHECKPOINT", help="Start from these weights.")] = None,
    overrides: Overrides = None,
    dry_run: DryRun = False,
) -> None:
    """Train a detector, or resume. Start it with torchrun to use several GPUs."""
    settings = load_recipe(recipe, overrides)
    read_manifest(Store(shards), "shards")
    from ovd_manifests.corpus import Corpus
    from ovd_trainer.data.shard_set import ShardSet
    from ovd_trainer.distributed import join_ranks
    from ovd_trainer.training import loop
    from ovd_trainer.training.additions import OtherInputs
    from ovd_trainer.training.dry_run import forecast_training

    store = Store(out or default_out("train", Path(recipe).stem, shards))
    with join_ranks() as ranks:
        training = ShardSet(shards)
        settings = settings.sized_for(training.images)
        validation = ShardSet(val_shards) if val_shards else None
        others = OtherInputs(
            ShardSet(caption_shards) if caption_shards else None, Corpus(Store(corpus)) if corpus else None
        )
        if dry_run:
            forecast = forecast_training(settings, training, store, ranks, validation, init, others)
            if ranks.is_first:
                print(forecast)
            return
        is_finished = loop.train(settings, training, store, ranks, validation, init, others)
    if not is_finished:
        ranks.say(f"Stopped, and saved in {store.show()}. The same command resumes.")
        raise typer.Exit(STOPPED)
    ranks.say(f"Trained for {settings.steps:,} steps: {store.show()}")
