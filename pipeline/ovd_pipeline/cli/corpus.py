"""ovd-pipeline corpus-clusters."""

from typing import Annotated

from typer import Argument, Option

from ovd_manifests.cli import Overrides
from ovd_manifests.errors import UserError
from ovd_pipeline.cli.options import Address, Data, Nodes, Workers


def corpus_clusters(
    captions: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="COCO Captions JSON, CC3M TSV or img2dataset's folder, to mine; one or more. "
            "[default: the training captions under --data]",
        ),
    ] = None,
    more_captions: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    concepts: Annotated[
        list[str] | None, Option(metavar="FILE", help="A list of your own, one concept a line; repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="DATASET|FILE", help="Leave out a dataset's novel names, or a list's; repeatable."),
    ] = None,
    data: Data = "data",
    out: Annotated[str, Option(metavar="DIR", help="Where to write: a folder or URL.")] = "out/corpus",
    overrides: Overrides = None,
    workers: Workers = None,
    address: Address = None,
    nodes: Nodes = 0,
) -> None:
    """Gather, embed and cluster the open corpus."""
    from ovd_manifests.settings import resolve
    from ovd_manifests.store import Store
    from ovd_pipeline.engine.runner import Runner
    from ovd_pipeline.jobs.corpus.inputs import read_inputs
    from ovd_pipeline.jobs.corpus.job import build_corpus
    from ovd_pipeline.jobs.corpus.settings import CorpusSettings
    from ovd_pipeline.reports.summary import summarise_corpus

    if more_captions and (not captions or concepts or exclude):
        raise UserError(f"put --captions, --concepts or --exclude before '{more_captions[0]}'")
    settings = resolve(CorpusSettings, {}, overrides, "corpus-clusters")
    store = Store(out)
    inputs = read_inputs(data, [*(captions or ()), *(more_captions or ())], concepts or (), exclude or ())
    with Runner(address, workers, settings.threads, nodes) as runner:
        manifest = build_corpus(settings, inputs, store, runner)
    print(summarise_corpus(store, manifest))
