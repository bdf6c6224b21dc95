"""What several commands share."""

from pathlib import PurePosixPath
from typing import Annotated

from typer import Argument, Option

from ovd_manifests.store import Store

RecipeName = Annotated[str, Argument(help="A bundled recipe's name, or a YAML file.")]
CheckpointPath = Annotated[
    str,
    Argument(
        help="A training run's folder, a checkpoint, or a published OWL such as google/owlvit-base-patch32."
    ),
]
Shards = Annotated[str, Option(metavar="DIR", help="An output of ovd-pipeline.")]
MovedEncoder = Annotated[
    str | None, Option(metavar="DIR", help="Where the checkpoint's text encoder is, if its folder has moved.")
]


def default_out(kind: str, *sources: str) -> str:
    names = (PurePosixPath(Store(source).path()).name.removeprefix("train-") for source in sources if source)
    return "out/" + "-".join([kind, *dict.fromkeys(names)])
