"""What both command-line programs share."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from ovd_manifests.errors import UserError

GC_THRESHOLD = 50_000  # objects. At its default, Python collects hundreds of times while importing torch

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
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # or the interpreter would search every module for garbage as it ends
    try:
        app()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
