"""Checks on a question, which need no model."""

from collections.abc import Sequence

from ovd_manifests.errors import UserError

SMALLEST_TILE = 32  # pixels


def clean_queries(queries: str | Sequence[str]) -> tuple[str, ...]:
    given = [queries] if isinstance(queries, str) else list(queries)
    if not given or not all(isinstance(name, str) and name.strip() for name in given):
        raise UserError("give at least one query, and no blank ones")
    if invalid := [name for name in given if name.encode(errors="ignore").decode() != name]:
        raise UserError(f"the query {invalid[0]!a} is not valid UTF-8")
    return tuple(dict.fromkeys(map(str, given)))


def check_options(threshold: float | None, tile: int | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"a threshold is from 0 to 1, and {threshold} is not")
    if tile is not None and tile < SMALLEST_TILE:
        raise UserError(f"a tile's side is in pixels, and at least {SMALLEST_TILE}")
