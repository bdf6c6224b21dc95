"""ovd-trainer evaluate, and ovd-trainer objectness."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ovd_manifests.cli import Overrides
from ovd_manifests.manifest import read_manifest
from ovd_manifests.store import Store
from ovd_trainer.cli.options import CheckpointPath, MovedEncoder, Shards, default_out
from ovd_trainer.evaluation.files import METRICS, OBJECTNESS_PLOT, REPORT, evaluation_files, objectness_files

if TYPE_CHECKING:
    from ovd_trainer.checkpoint import Checkpoint
    from ovd_trainer.evaluation.evaluator import Evaluator
    from ovd_trainer.models.base import DetectionModel

EvaluationOut = Annotated[str | None, Option(metavar="DIR", help="[default: out/eval-CHECKPOINT-SHARDS]")]


def evaluate(
    checkpoint: CheckpointPath,
    shards: Shards,
    out: EvaluationOut = None,
    text_encoder: MovedEncoder = None,
    overrides: Overrides = None,
) -> None:
    """Score each class, and write a report of the mistakes. Start it with torchrun to use several GPUs."""
    with _evaluation(checkpoint, shards, out, text_encoder, overrides) as (evaluator, model, saved, store):
        from ovd_trainer.evaluation.page import report_page
        from ovd_trainer.evaluation.scores import score_scan
        from ovd_trainer.evaluation.table import class_table

        files = evaluation_files(store)
        scan = evaluator.scan(model, saved.history())

        def report() -> None:
            files.remove(REPORT)  # so that an interruption leaves no page about other figures
            scores = score_scan(scan, evaluator.shards, model, saved.header.calibration, files)
            print(class_table(scores.metrics), scores.summary(), sep="\n\n")
            origin = {"model": _last_part(checkpoint), "shards": _last_part(shards)}
            origin["training steps"] = f"{saved.header.step:,}"
            origin["image size"] = (
                f"up to {evaluator.recipe.test.short_side} by {evaluator.recipe.test.max_side}"
            )
            files.write(REPORT, report_page(scores, evaluator.shards, origin).encode())

        evaluator.ranks.on_first(report)
        evaluator.ranks.say(f"Wrote {store.show(METRICS)} and {store.show(REPORT)}")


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


def _last_part(location: str) -> str:
    """Enough to recognise a folder or URL by, on a page that may be shared."""
    return PurePosixPath(Store(location).root).name.encode(errors="replace").decode()


@contextmanager
def _evaluation(
    checkpoint: str, shards: str, out: str | None, text_encoder: str | None, overrides: list[str] | None
) -> Iterator[tuple["Evaluator", "DetectionModel", "Checkpoint", Store]]:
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
            saved,
            store,
        )
