"""ovd-pipeline report and verify, which look at a finished output."""

from typing import Annotated

from typer import Argument, Option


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


def verify(out: Annotated[str, Argument(help="A finished output.")]) -> None:
    """Check an output's files against its manifest."""
    from ovd_manifests.store import Store
    from ovd_pipeline.reports.verify import verify_output

    print(verify_output(Store(out)))
