"""Rendering a page. Templates extend base.html, and whatever is put into them is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ovd_manifests.store import Store

REPORT = "report.html"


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
    return environment.get_template(template).render(**values)


def write_page(folder: Store, page: str) -> str:
    """Returns where the page is."""
    folder.write(REPORT, page.encode())
    return folder.show(REPORT)
