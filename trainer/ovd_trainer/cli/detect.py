"""ovd-trainer detect."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ovd_manifests.cli import Overrides
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import json_bytes
from ovd_manifests.ownership.results import Results
from ovd_manifests.store import Store
from ovd_trainer.cli.options import CheckpointPath, MovedEncoder
from ovd_trainer.recipe import DEFAULT_THRESHOLD

DETECTIONS = "detections.json"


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
    from ovd_trainer.inference.detector import Detector, clean_queries, open_picture

    names = clean_queries(queries)
    store = Store(out)
    pictures = _picture_names(images)
    if overwritten := {Path(store.path(name)).resolve() for name in pictures} & set(
        map(Path.resolve, images)
    ):
        raise UserError(f"{min(overwritten)} would be drawn over: choose another --out")
    files = Results(store, [DETECTIONS, *pictures], _is_released)
    detector = Detector(checkpoint, overrides, text_encoder)
    results = []
    for path, name in zip(images, pictures, strict=True):
        image = open_picture(path)
        found = detector.detect(image, names, threshold)
        with files.create(name) as file:
            detector.draw(image, found).save(file, "JPEG", quality=90)
        where = {"image": _text(path), "picture": _text(store.show(name))}
        size = {"width": image.width, "height": image.height}
        results.append(where | size | {"detections": [each._asdict() for each in found]})
    text = json_bytes(results)
    files.write(DETECTIONS, text)
    typer.echo(text, nl=False)


def _is_released(out: Store, name: str) -> bool:
    """Whether ovdkit 0.2 wrote this file: its detections.json, or a picture that is named there."""
    listing = out.read(DETECTIONS) if out.is_file(DETECTIONS) else b""
    is_ours = listing.startswith(b'[\n  {\n    "image": ') and b'\n    "picture": ' in listing
    return is_ours and (name == DETECTIONS or os.fsencode(f'/{name}",') in listing)


def _text(path: str | Path) -> str:
    """A file's name as valid text, which JSON needs and file systems do not."""
    return os.fsencode(path).decode(errors="replace")


def _picture_names(images: list[Path]) -> list[str]:
    """Numbered only if two would otherwise be the same."""
    clash = max(Counter(path.stem.casefold() for path in images).values()) > 1
    return [f"{f'{number}-' if clash else ''}{path.stem}.boxes.jpg" for number, path in enumerate(images, 1)]


def spread_queries(arguments: list[str]) -> list[str]:
    """Turn `--query a b` into `--query a --query b`, the only form that the parser knows."""
    spread: list[str] = []
    for argument in arguments:
        if spread[-2:-1] == ["--query"] and not argument.startswith("--"):
            spread.append("--query")
        spread.append(argument)
    return spread
