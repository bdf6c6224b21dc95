"""ovd-pipeline inspect."""

from ovd_manifests.cli import Overrides
from ovd_pipeline.cli.options import Data, Dataset, Images, Limit, Out, Split, load_dataset_spec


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
