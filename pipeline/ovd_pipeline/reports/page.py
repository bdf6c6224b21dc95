"""The pipeline's pages, and the file that they are written to."""

from typing import Any

from ovd_manifests.manifest import with_locations
from ovd_manifests.ownership.results import Results
from ovd_manifests.pages import render_page
from ovd_manifests.privacy import shareable
from ovd_manifests.store import Store

REPORT = "report.html"
_RELEASED_MARKS = (b"--paper: #fff; --ink: #1d2129;", b"<h2>How it was made</h2>")  # on ovdkit 0.2's pages


def render(template: str, **values: Any) -> str:
    values["manifest"] = with_locations(values["manifest"], shareable)
    return render_page("ovd_pipeline.reports", template, **values)


def page_results(folder: Store) -> Results:
    return Results(folder, [REPORT], _is_released_page)


def _is_released_page(folder: Store, name: str) -> bool:
    page = folder.read(name)
    return all(mark in page for mark in _RELEASED_MARKS)
