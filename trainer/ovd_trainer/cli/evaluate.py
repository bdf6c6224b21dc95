"""ovd-trainer evaluate, and ovd-trainer objectness."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ovd_manifests.cli import Overrides
from ovd_manifests.manifest import read_manifest
from ovd_manifests.store import Store
from ovd_trainer.cli.options import CheckpointPath, MovedEncoder, Shards, default_out
from ovd_trainer.evaluation.files import METRICS, OBJECTNESS_PLOT, evaluation_files, objectness_files

if TYPE_CHECKING:
    from ovd_trainer.evaluation.evaluator import Evaluator
    from ovd_trainer.history import History
    from ovd_trainer.models.base import DetectionModel

EvaluationOut = Annotated[str | None, Option(metavar="DIR", help="[default: out/eval-CHECKPOINT-SHARDS]")]


def evaluate(
    checkpoint: CheckpointPath,
    shards: Shards,
    out: EvaluationOut = None,
    text_encoder: MovedEncoder = None,
    overrides: Overrides = None,
) -> None:
    """Write metrics.json and a COCO-style results.json. Start it with torchrun to use several GPUs."""
    with _evaluation(checkpoint, shards, out, text_encoder, overrides) as (evaluator, model, history, store):
        evaluator.run(model, history, evaluation_files(store))
        evaluator.ranks.say(f"Wrote {store.show(METRICS)}")


def objectness(
    checkpoint: CheckpointPath,
    shards: Shards,
    out: EvaluationOut = None,
    text_encoder: MovedEncoder = None,
    overrides: Overrides = None,
) -> None:
    """Plot the objectness of base, novel and background proposals, with each group's recall."""
    with _evaluation(checkpoint, shards, out, text_encoder, overrides) as (evaluator, model, _, store):
        from ovd_trainer.evaluation.objectness import report_objectness

        report_objectness(evaluator, model, objectness_files(store))
        evaluator.ranks.say(f"Wrote {store.show(OBJECTNESS_PLOT)}")


@contextmanager
def _evaluation(
    checkpoint: str, shards: str, out: str | None, text_encoder: str | None, overrides: list[str] | None
) -> Iterator[tuple["Evaluator", "DetectionModel", "History", Store]]:
    read_manifest(Store(shards), "shards")
    from ovd_trainer.data.shard_set import ShardSet
    from ovd_trainer.distributed import join_ranks
    from ovd_trainer.evaluation.evaluator import Evaluator
    from ovd_trainer.pretrained import open_model

    saved = open_model(checkpoint)
    validation = ShardSet(shards)
    recipe = saved.recipe(overrides)
    text = saved.text(recipe, text_encoder)
    run_folder = saved.url.rpartition("/checkpoints/")[0]
    store = Store(out or default_out("eval", run_folder, checkpoint.removesuffix(".safetensors"), shards))
    with join_ranks() as ranks:
        evaluator = Evaluator(validation, text, recipe, ranks)
        yield (
            evaluator,
            saved.model(recipe, text).requires_grad_(False).to(ranks.device),
            saved.history(),
            store,
        )
