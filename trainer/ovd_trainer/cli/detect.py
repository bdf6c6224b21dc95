"""ovd-trainer detect."""

import shutil
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ovd_manifests.cli import Overrides
from ovd_manifests.store import Store
from ovd_trainer.cli.options import CheckpointPath, MovedEncoder, OneLabel, Queries, Threshold
from ovd_trainer.inference.asking import check_options, clean_queries
from ovd_trainer.inference.bulk.names import DETECTIONS, INDEXES, SKIPPED, Format

if TYPE_CHECKING:
    from ovd_trainer.inference.bulk.job import Summary

LISTED = 10  # classes, and skipped files, in the summary


def detect(
    checkpoint: CheckpointPath,
    images: Annotated[list[str], Argument(help="Images, videos or folders of them, as paths or URLs.")],
    queries: Queries = None,
    threshold: Threshold = None,
    one_label: OneLabel = None,
    form: Annotated[
        Format, Option("--format", help="All but json are datasets of pre-labels.")
    ] = Format.JSON,
    pictures: Annotated[
        bool | None, Option("--pictures/--no-pictures", help="Draw the boxes. [default: only for json]")
    ] = None,
    tile: Annotated[int | None, Option(metavar="PIXELS", help="Also search tiles of this side.")] = None,
    every: Annotated[int, Option(min=1, metavar="N", help="Take one of every N frames of a video.")] = 1,
    out: Annotated[str | None, Option(metavar="DIR", help="[default: out/detect, or out/FORMAT]")] = None,
    text_encoder: MovedEncoder = None,
    overrides: Overrides = None,
) -> None:
    """Find things in images, folders and videos, and draw them or write them as pre-labels."""
    names = clean_queries(queries) if queries else None
    check_options(threshold, tile)
    from ovd_trainer.inference.bulk.output import Output
    from ovd_trainer.inference.bulk.sources import list_sources

    is_dataset = form != Format.JSON
    store = Store(out or (f"out/{form}" if is_dataset else "out/detect"))
    sources, other_files = list_sources(images, store)
    output = Output(store, sources, form, not is_dataset if pictures is None else pictures)
    from ovd_trainer.inference.bulk.job import Job
    from ovd_trainer.inference.detector import Detector

    detector = Detector(checkpoint, overrides, text_encoder)
    if is_dataset and one_label is None and not set(names or ()) <= set(detector.classes):
        one_label = True  # in a dataset, two boxes are two objects
    summary = Job(detector, detector.search(names, threshold, tile, one_label), sources, output, every).run()
    if not (is_dataset or sys.stdout.isatty()):
        with store.stream(DETECTIONS) as listing:
            shutil.copyfileobj(listing, sys.stdout.buffer)
        sys.stdout.flush()
    lines = [*_summary_lines(summary, other_files, store), f"Wrote {store.show(INDEXES[form][0])}"]
    print("\n".join("".join(filter(str.isprintable, line)) for line in lines), file=sys.stderr)


def _summary_lines(summary: "Summary", other_files: int, out: Store) -> list[str]:
    places = [_counted(summary.images, "image")] if summary.images else []
    if summary.frames:
        places.append(f"{_counted(summary.frames, 'frame')} of {_counted(summary.videos, 'video')}")
    found = [f"{count:,} {query}" for query, count in summary.objects.most_common(LISTED)]
    if len(summary.objects) > LISTED:
        found.append(f"and {len(summary.objects) - LISTED:,} more classes")
    total = f"Found {_counted(summary.objects.total(), 'object')} in {' and '.join(places)}"
    lines = [f"{total}: {', '.join(found)}." if found else f"{total}. A lower --threshold may find some."]
    if summary.reused:
        lines.append(f"An earlier run had already done {summary.reused:,} of them.")
    if other_files:
        lines.append(
            f"Passed over {_counted(other_files, 'file')} of other kinds, or made by `detect` itself."
        )
    if summary.skipped:
        lines.append(f"Skipped {_counted(len(summary.skipped), 'file')}, listed in {out.show(SKIPPED)}:")
        lines += [f"  {skip.source.shown}: {skip.reason}" for skip in summary.skipped[:LISTED]]
    return lines


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spread_queries(arguments: list[str]) -> list[str]:
    """Turn `--query a b` into `--query a --query b`, the only form that the parser knows."""
    spread: list[str] = []
    for argument in arguments:
        if spread[-2:-1] == ["--query"] and not argument.startswith("--"):
            spread.append("--query")
        spread.append(argument)
    return spread
