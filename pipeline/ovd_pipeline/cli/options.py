"""What several commands share."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from ovd_pipeline.datasets.spec import Spec

Dataset = Annotated[
    str, Argument(help="A bundled name, a manifest, an annotation file or an export's folder.")
]
Data = Annotated[str, Option(metavar="DIR", help="The folder or URL that holds coco/, lvis/, vg/, ...")]
Out = Annotated[
    str | None, Option(metavar="DIR", help="Where to write: a folder or URL. [default: out/NAME]")
]
Images = Annotated[list[str] | None, Option(metavar="DIR", help="Where the images are; repeatable.")]
Split = Annotated[str | None, Option(metavar="NAME", help="Which of an export's splits. [default: train]")]
Limit = Annotated[int | None, Option(metavar="IMAGES", min=1, help="Read only the first so many images.")]
Workers = Annotated[int | None, Option(metavar="N", min=1, help="At most this many workers.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="Use this Ray cluster, or 'auto'.")]
Nodes = Annotated[int, Option(metavar="N", min=0, help="Wait until the cluster has this many nodes.")]


def load_dataset_spec(
    dataset: str, data: str, overrides: list[str] | None, **options: Any
) -> tuple["Spec", str]:
    """The dataset's settings, and a name for its outputs."""
    from ovd_pipeline.datasets.spec import load_dataset

    return load_dataset(dataset, data, overrides or (), options)
