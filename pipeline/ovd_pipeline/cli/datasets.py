"""ovd-pipeline download and inspect."""

from typing import Annotated

from typer import Argument, Option

from ovd_manifests.cli import Overrides
from ovd_pipeline.cli.options import Data, Dataset, Images, Limit, Out, Split, load_dataset_spec

Datasets = Annotated[list[str], Argument(metavar="DATASET...", help="Bundled names or manifests.")]
Mirror = Annotated[str | None, Option(metavar="URL", help="A server that has the archives, by their names.")]
Again = Annotated[bool, Option("--again", help="Fetch what seems to be there too, and add missing files.")]
OnlyAsk = Annotated[bool, Option("--dry-run", help="Check the addresses and the disk; write nothing.")]


def download(
    datasets: Datasets,
    data: Data = "data",
    mirror: Mirror = None,
    again: Again = False,
    dry_run: OnlyAsk = False,
) -> None:
    """Fetch and unpack datasets from their official addresses. Rerun to resume."""
    from ovd_pipeline.datasets.downloading import download_datasets
    from ovd_pipeline.datasets.spec import load_spec

    for line in download_datasets([load_spec(each, data) for each in datasets], mirror, again, dry_run):
        print(line, flush=True)
    print("nothing was written" if dry_run else f"ready: {', '.join(datasets)}")


def inspect(
    dataset: Dataset = "demo",
    data: Data = "data",
    out: Out = None,
    images: Images = None,
    split: Split = None,
    limit: Limit = None,
    overrides: Overrides = None,
) -> None:
    """Count a dataset, say what would be skipped, and draw a few images."""
    from ovd_manifests.store import Store
    from ovd_pipeline.reports.inspection import inspect_dataset

    spec, name = load_dataset_spec(dataset, data, overrides, images=images, split=split, limit=limit)
    print(inspect_dataset(spec, Store(out or f"out/{name}-inspect")))
