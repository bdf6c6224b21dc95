"""Training `finetune` with several seeds and scoring it, in one process, so that the runs share features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ovd_corpus.hardware import default_device
from ovd_manifests.store import Store
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.distributed import Ranks
from ovd_trainer.evaluation.evaluator import Evaluator
from ovd_trainer.evaluation.metrics import Figures, Outcome, score
from ovd_trainer.pretrained import open_model
from ovd_trainer.recipe import OwlSettings, load_recipe
from ovd_trainer.training.additions import OtherInputs
from ovd_trainer.training.loop import train

Folder = Annotated[str, typer.Option(metavar="DIR")]


def train_seeds(
    out: Path,
    overrides: Sequence[str],
    seeds: int,
    shards: ShardSet,
    validation: ShardSet | None = None,
    others: OtherInputs | None = None,
) -> list[str]:
    """The runs' folders. One that is finished already is not trained again."""
    folders = [str(out / f"seed-{seed}") for seed in range(seeds)]
    for seed, folder in enumerate(folders):
        recipe = load_recipe("finetune", [*overrides, f"seed={seed}"])
        if not train(recipe, shards, Store(folder), Ranks(default_device()), validation, others=others):
            raise typer.Exit(1)
    return folders


def detect_in(name: str, tests: Sequence[ShardSet], fit: str) -> list[list[Outcome]]:
    """What a run or a published model finds in each set, with that `model.fit`."""
    saved = open_model(name)
    recipe = saved.recipe([f"model.fit={fit}"])
    ranks = Ranks(default_device())
    model = saved.model(recipe).to(ranks.device)
    model.keep_features()
    return [
        Evaluator(each, model.text, recipe, ranks).scan(model, saved.history()).outcomes for each in tests
    ]


def fit_of(overrides: Sequence[str]) -> str:
    """The runs' `model.fit`, which the pretrained model must share to be compared with them."""
    settings = load_recipe("finetune", overrides).model
    assert isinstance(settings, OwlSettings)
    return settings.fit


def figures(outcomes: Sequence[Outcome], shards: ShardSet) -> Figures:
    return score(outcomes, shards.classes, shards.manifest.benchmark)["bbox"]
