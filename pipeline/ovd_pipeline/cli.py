"""ovd-pipeline. Commands import what they need when they run, so that --help is instant."""

import os
import re
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ovd_manifests.cli import Overrides, new_app, run
from ovd_manifests.errors import UserError

PART_DONE = 3  # the exit status of a part that finished before the others

app = new_app("Turn box datasets into training shards for open-vocabulary detection.")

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
Part = Annotated[str, Option(metavar="I/N", help="Do one share of the work, for job arrays; from 1.")]
Nodes = Annotated[int, Option(metavar="N", min=0, help="Wait until the cluster has this many nodes.")]
CaptionsFrom = Annotated[str | None, Option(metavar="OUT", help="Reuse another output's captions.")]


@app.command("captions", help="Write shards with pseudo captions for every object.")
@app.command("shards", help="Write shards without captions: baselines and validation sets.")
def make_shards(
    context: typer.Context,
    dataset: Dataset = "demo",
    data: Data = "data",
    out: Out = None,
    images: Images = None,
    split: Split = None,
    limit: Limit = None,
    overrides: Overrides = None,
    captions_from: CaptionsFrom = None,
    workers: Workers = None,
    address: Address = None,
    nodes: Nodes = 0,
    part: Part = "1/1",
) -> None:
    from ovd_manifests.store import Store
    from ovd_pipeline.engine.runner import Runner
    from ovd_pipeline.jobs.shards.job import run_job
    from ovd_pipeline.reports.summary import summarise

    share = _parse_part(part)
    spec, name = _load(dataset, data, overrides, images=images, split=split, limit=limit)
    store, source = Store(out or f"out/{name}"), Store(captions_from) if captions_from else None
    with Runner(address, workers, spec.threads, nodes) as runner:
        manifest = run_job(spec, store, runner, context.info_name == "captions", source, share)
    if manifest is None:
        print(f"part {part} is done; the last part, or a rerun without --part, completes {store.show()}")
        raise typer.Exit(PART_DONE)
    print(summarise(store, manifest))


@app.command()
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
    settings, store = resolve(CorpusSettings, {}, overrides, "corpus-clusters"), Store(out)
    inputs = read_inputs(data, [*(captions or ()), *(more_captions or ())], concepts or (), exclude or ())
    with Runner(address, workers, settings.threads, nodes) as runner:
        manifest = build_corpus(settings, inputs, store, runner)
    print(summarise_corpus(store, manifest))


@app.command()
def report(
    folder: Annotated[str, Argument(metavar="OUT", help="Finished shards or a corpus.")],
    out: Annotated[
        str | None, Option(metavar="DIR", help="Where to put report.html: a folder or URL. [default: OUT]")
    ] = None,
) -> None:
    """Describe an output on one self-contained page."""
    from ovd_manifests.checked import CheckedStore
    from ovd_manifests.corpus import Corpus
    from ovd_manifests.manifest import read_manifest
    from ovd_manifests.store import Store
    from ovd_pipeline.reports.page import REPORT, page_results

    store = Store(folder)
    results = page_results(Store(out or folder))
    if read_manifest(store).kind == "corpus":
        from ovd_pipeline.reports.corpus import corpus_page

        page = corpus_page(Corpus(store))
    else:
        from ovd_pipeline.reports.shards import shards_page

        manifest = read_manifest(store, "shards")
        page = shards_page(CheckedStore(folder, manifest.files), manifest)
    results.write(REPORT, page.encode())
    print(results.store.show(REPORT))


@app.command()
def train_captioner(
    data: Data = "data",
    out: Annotated[str, Option(metavar="DIR", help="Where to write the model.")] = "out/captioner",
    captions_from: Annotated[
        list[str] | None, Option(metavar="OUT", help="Learn from an earlier run's captions; repeatable.")
    ] = None,
    limit: Limit = None,
    overrides: Overrides = None,
    workers: Workers = None,
    address: Address = None,
    nodes: Nodes = 0,
) -> None:
    """Train PCL's style-conditioned captioner, for --set captioner=OUT."""
    from ovd_manifests.settings import resolve
    from ovd_manifests.store import Store
    from ovd_pipeline.engine.runner import Runner
    from ovd_pipeline.jobs.captioner import job
    from ovd_pipeline.jobs.captioner.settings import StyleSettings
    from ovd_pipeline.reports.summary import summarise_captioner

    settings, store = resolve(StyleSettings, {"limit": limit}, overrides, "train-captioner"), Store(out)
    with Runner(address, workers, nodes=nodes) as runner:
        manifest = job.embed_and_train(
            settings, data, captions_from or [], store, runner, before_training=runner.close
        )
    print(summarise_captioner(store, manifest))


@app.command()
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

    spec, name = _load(dataset, data, overrides, images=images, split=split, limit=limit)
    print(inspect_dataset(spec, Store(out or f"out/{name}-inspect")))


@app.command()
def verify(out: Annotated[str, Argument(help="A finished output.")]) -> None:
    """Check an output's files against its manifest."""
    from ovd_manifests.store import Store
    from ovd_pipeline.reports.verify import verify_output

    print(verify_output(Store(out)))


@app.command()
def fetch(dataset: Dataset = "demo", overrides: Overrides = None) -> None:
    """Cache a job's models, for nodes with no internet."""
    from ovd_pipeline.datasets.spec import load_spec
    from ovd_pipeline.engine.models import fetch_model

    spec = load_spec(dataset, overrides=overrides or ())
    for role in ("captioner", "text_encoder"):
        model = fetch_model(role, getattr(spec, role))
        print(f"{role}: {model.name} at {model.revision[:12]} is here")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def node(context: typer.Context) -> None:
    """Run a cluster's node. Takes the options of `ray start`: --head, or --address HOST:PORT."""
    from ovd_pipeline.engine.runner import run_node

    raise typer.Exit(run_node(context.args))


def _load(dataset: str, data: str, overrides: list[str] | None, **options: Any) -> Any:
    from ovd_pipeline.datasets.spec import load_dataset

    return load_dataset(dataset, data, overrides or (), options)


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--part takes I/N with I from 1 to N, not '{text}'")
    return int(match[1]), int(match[2])


def main() -> None:
    """Having joined a cluster, it ends without taking Ray's client apart.

    That can crash while calls to a lost node are pending, and would turn a finished run into a failed one.
    """
    try:
        run(app)
    except SystemExit as end:
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            raise
        sys.stdout.flush()
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr, flush=True)
        os._exit(1 if isinstance(end.code, str) else end.code or 0)
