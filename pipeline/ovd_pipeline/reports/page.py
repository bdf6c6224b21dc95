"""Rendering a page. Templates extend base.html, and whatever is put into them is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ovd_manifests.manifest import with_locations
from ovd_manifests.ownership.results import Results
from ovd_manifests.privacy import shareable
from ovd_manifests.store import Store

REPORT = "report.html"
_RELEASED_MARKS = (b"--paper: #fff; --ink: #1d2129;", b"<h2>How it was made</h2>")  # on ovdkit 0.2's pages


def render(template: str, **values: Any) -> str:
    """base.html needs `title` and `manifest`."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    values["manifest"] = with_locations(values["manifest"], shareable)
    return environment.get_template(template).render(**values)


def page_results(folder: Store) -> Results:
    return Results(folder, [REPORT], _is_released_page)


def _is_released_page(folder: Store, name: str) -> bool:
    page = folder.read(name)
    return all(mark in page for mark in _RELEASED_MARKS)
