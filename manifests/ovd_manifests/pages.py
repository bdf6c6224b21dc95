"""Rendering a self-contained page. Templates extend base.html, and whatever is put into them is escaped."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render_page(package: str, template: str, **values: Any) -> str:
    """A template in the package's `templates` folder. base.html needs `title` and `manifest`."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("ovd_manifests")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment.get_template(template).render(**values)
