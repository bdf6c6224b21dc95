"""What several commands share."""

from pathlib import PurePosixPath
from typing import Annotated

from typer import Argument, Option

from ovd_manifests.store import Store

RecipeName = Annotated[str, Argument(help="A bundled recipe's name, or a YAML file.")]
CheckpointPath = Annotated[
    str,
    Argument(help="A run's folder, a checkpoint, or a Hub repository such as google/owlvit-base-patch32."),
]
Shards = Annotated[str, Option(metavar="DIR", help="An output of ovd-pipeline.")]
MovedEncoder = Annotated[
    str | None, Option(metavar="DIR", help="Where the checkpoint's text encoder is, if its folder has moved.")
]
Queries = Annotated[
    list[str] | None,
    Option("--query", metavar="TEXT...", help="One or more things to find. [default: the trained classes]"),
]
Threshold = Annotated[
    float | None, Option(min=0, max=1, help="The lowest score to report. [default: the model's own]")
]
OneLabel = Annotated[
    bool | None,
    Option(
        "--one-label/--many-labels",
        help="Give an object only its best query, or every one that passes. [default: one trained class]",
    ),
]


def default_out(kind: str, *sources: str) -> str:
    names = (PurePosixPath(Store(source).root).name.removeprefix("train-") for source in sources if source)
    return "out/" + "-".join([kind, *dict.fromkeys(names)])
