"""What both command-line programs share."""

import sys
from typing import Annotated

import typer

from ovd_manifests.errors import UserError

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change any setting; repeatable.")
]


def new_app(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run(app: typer.Typer) -> None:
    """Run a program, showing users' mistakes and refusals by the system as one short message."""
    try:
        app()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
