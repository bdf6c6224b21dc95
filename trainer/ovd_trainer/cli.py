"""ovd-trainer. Each command imports torch itself, so that `--help` and simple mistakes answer at once."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ovd_manifests.cli import Overrides, new_app, run
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import json_bytes, read_manifest
from ovd_manifests.store import Store
from ovd_trainer.recipe import DEFAULT_THRESHOLD, load_recipe

if TYPE_CHECKING:
    from ovd_trainer.evaluation.evaluator import Evaluator
    from ovd_trainer.history import History
    from ovd_trainer.models.base import DetectionModel

app = new_app("Train open-vocabulary detectors on shards, evaluate them, and query them with free text.")
STOPPED = 143  # what a shell reports for SIGTERM, which schedulers take as pre-emption
DETECTIONS = "detections.json"
DEFAULT_ENCODER = "RN50"  # the pipeline's, fetched for recipes that take any

RecipeName = Annotated[str, Argument(help="A bundled recipe's name, or a YAML file.")]
CheckpointPath = Annotated[str, Argument(help="A checkpoint, or a training run's folder for its latest.")]
Shards = Annotated[str, Option(metavar="DIR", help="An output of ovd-pipeline.")]
EvaluationOut = Annotated[str | None, Option(metavar="DIR", help="[default: out/eval-CHECKPOINT-SHARDS]")]
MovedEncoder = Annotated[
    str | None, Option(metavar="DIR", help="Where the checkpoint's text encoder is, if its folder has moved.")
]


@app.command()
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
) -> None:
    """Train a detector, or resume. Start it with torchrun to use several GPUs."""
    settings = load_recipe(recipe, overrides)
    read_manifest(Store(shards), "shards")
    from ovd_manifests.corpus import Corpus
    from ovd_trainer.data.shard_set import ShardSet
    from ovd_trainer.distributed import join_ranks
    from ovd_trainer.training import loop
    from ovd_trainer.training.additions import OtherInputs

    store = Store(out or _default_out("train", Path(recipe).stem, shards))
    training, validation = ShardSet(shards), ShardSet(val_shards) if val_shards else None
    others = OtherInputs(
        ShardSet(caption_shards) if caption_shards else None, Corpus(Store(corpus)) if corpus else None
    )
    with join_ranks() as ranks:
        if not loop.train(settings, training, store, ranks, validation, init, others):
            ranks.say(f"Stopped, and saved in {store.show()}. The same command resumes.")
            raise typer.Exit(STOPPED)
        ranks.say(f"Trained for {settings.steps:,} steps: {store.show()}")


@app.command()
def fetch(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Cache a recipe's backbone and text encoder, for nodes with no internet."""
    settings = load_recipe(recipe, overrides)
    from ovd_corpus.clip_files import clip_folder
    from ovd_trainer.models.backbones import build_backbone

    if settings.model.backbone.pretrained and not settings.backbone_weights:
        typer.echo(f"{settings.model.backbone.name}: {build_backbone(settings.model.backbone).fetch()}")
    encoder = settings.text_encoder or DEFAULT_ENCODER
    typer.echo(f"{encoder}: {clip_folder(encoder)}")


@app.command()
def evaluate(
    checkpoint: CheckpointPath,
    shards: Shards,
    out: EvaluationOut = None,
    text_encoder: MovedEncoder = None,
    overrides: Overrides = None,
) -> None:
    """Write metrics.json and a COCO-style results.json. Start it with torchrun to use several GPUs."""
    with _evaluation(checkpoint, shards, out, text_encoder, overrides) as (evaluator, model, history, store):
        from ovd_trainer.evaluation.evaluator import METRICS

        evaluator.run(model, history, store)
        evaluator.ranks.say(f"Wrote {store.show(METRICS)}")


@app.command()
def objectness(
    checkpoint: CheckpointPath,
    shards: Shards,
    out: EvaluationOut = None,
    text_encoder: MovedEncoder = None,
    overrides: Overrides = None,
) -> None:
    """Plot the objectness of base, novel and background proposals, with each group's recall."""
    with _evaluation(checkpoint, shards, out, text_encoder, overrides) as (evaluator, model, _, store):
        from ovd_trainer.evaluation.objectness import PLOT, report_objectness

        report_objectness(evaluator, model, store)
        evaluator.ranks.say(f"Wrote {store.show(PLOT)}")


@contextmanager
def _evaluation(
    checkpoint: str, shards: str, out: str | None, text_encoder: str | None, overrides: list[str] | None
) -> Iterator[tuple["Evaluator", "DetectionModel", "History", Store]]:
    read_manifest(Store(shards), "shards")
    from ovd_trainer.checkpoint import Checkpoint
    from ovd_trainer.data.shard_set import ShardSet
    from ovd_trainer.detector import locate_encoder
    from ovd_trainer.distributed import join_ranks
    from ovd_trainer.evaluation.evaluator import Evaluator, class_texts

    saved, validation = Checkpoint(checkpoint), ShardSet(shards)
    recipe, encoder = saved.recipe(overrides), locate_encoder(saved, text_encoder)
    run_folder = saved.url.rpartition("/checkpoints/")[0]
    store = Store(out or _default_out("eval", run_folder, checkpoint.removesuffix(".safetensors"), shards))
    with join_ranks() as ranks:
        evaluator = Evaluator(
            validation, ranks.on_first(lambda: class_texts(validation, encoder)), recipe, ranks
        )
        yield evaluator, saved.model(recipe).to(ranks.device), saved.history(), store


@app.command()
def detect(
    checkpoint: CheckpointPath,
    images: Annotated[list[Path], Argument(exists=True, dir_okay=False)],
    queries: Annotated[list[str], Option("--query", metavar="TEXT...", help="One or more things to find.")],
    threshold: Annotated[float, Option(min=0, max=1, help="The lowest score to report.")] = DEFAULT_THRESHOLD,
    out: Annotated[str, Option(metavar="DIR", help="For detections.json and the pictures.")] = "out/detect",
    text_encoder: MovedEncoder = None,
    overrides: Overrides = None,
) -> None:
    """Find things by name. Prints the boxes as JSON, and draws them."""
    from ovd_trainer.detector import Detector, clean_queries, open_picture

    names, store = clean_queries(queries), Store(out)
    pictures = _picture_names(images)
    if overwritten := {Path(store.path(name)).resolve() for name in pictures} & set(
        map(Path.resolve, images)
    ):
        raise UserError(f"{min(overwritten)} would be drawn over: choose another --out")
    detector, results = Detector(checkpoint, overrides, text_encoder), []
    for path, name in zip(images, pictures, strict=True):
        image = open_picture(path)
        found = detector.detect(image, names, threshold)
        with store.create(name) as file:
            detector.draw(image, found).save(file, "JPEG", quality=90)
        where = {"image": _text(path), "picture": _text(store.show(name))}
        size = {"width": image.width, "height": image.height}
        results.append(where | size | {"detections": [each._asdict() for each in found]})
    text = json_bytes(results)
    store.write(DETECTIONS, text)
    typer.echo(text, nl=False)


def _text(path: str | Path) -> str:
    """A file's name as valid text, which JSON needs and file systems do not."""
    return os.fsencode(path).decode(errors="replace")


def _picture_names(images: list[Path]) -> list[str]:
    """Numbered only if two would otherwise be the same."""
    clash = max(Counter(path.stem.casefold() for path in images).values()) > 1
    return [f"{f'{number}-' if clash else ''}{path.stem}.boxes.jpg" for number, path in enumerate(images, 1)]


def _default_out(kind: str, *sources: str) -> str:
    names = (PurePosixPath(Store(source).path()).name.removeprefix("train-") for source in sources if source)
    return "out/" + "-".join([kind, *dict.fromkeys(names)])


def spread_queries(arguments: list[str]) -> list[str]:
    """Turn `--query a b` into `--query a --query b`, the only form that the parser knows."""
    spread: list[str] = []
    for argument in arguments:
        if spread[-2:-1] == ["--query"] and not argument.startswith("--"):
            spread.append("--query")
        spread.append(argument)
    return spread


def main() -> None:
    sys.argv[1:] = spread_queries(sys.argv[1:])
    try:
        run(app)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which may not be imported
            raise
        sys.exit("error: the GPU ran out of memory: rerun with a lower --set run.micro_batch")
