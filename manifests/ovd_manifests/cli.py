"""What both command-line programs share."""

import atexit
import gc
import sys
import traceback
from typing import Annotated

import typer

from ovd_manifests.errors import UserError
from ovd_manifests.privacy import without_secrets

GC_THRESHOLD = 50_000  # objects. At its default, Python collects hundreds of times while importing torch

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change any setting; repeatable.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check the inputs, time a sample, and estimate; write nothing.")
]


def new_app(description: str) -> typer.Typer:
    app = typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_common_options)
    return app


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"ovdkit {version('ovdkit')}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def _print_traceback(_kind: object, error: BaseException, _frames: object) -> None:
    sys.stderr.write(without_secrets("".join(traceback.format_exception(error))))


def run(app: typer.Typer) -> None:
    """Run a program, showing users' mistakes and refusals by the system as one short message."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # or the interpreter would search every module for garbage as it ends
    try:
        app()
    except (UserError, OSError) as error:
        sys.exit(without_secrets(f"error: {error}"))
    finally:
        sys.excepthook = _print_traceback  # in place of typer's, since a library's error may quote a URL
