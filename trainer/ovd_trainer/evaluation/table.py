"""Each class's figures, as a table for the terminal."""

from collections.abc import Sequence
from typing import Any

MOST_ROWS = 100
LONGEST_NAME = 32
RATES = ("AP", "AP50", "threshold", "precision", "recall", "F1")


def class_table(metrics: dict[str, Any]) -> str:
    """The classes with the most objects first, and then all of them together."""
    classes = sorted(metrics["per_class"], key=lambda each: -each["objects"])
    total = {"name": "all", "objects": sum(each["objects"] for each in classes)}
    rows = [_cells(each) for each in (*classes[:MOST_ROWS], total | metrics["bbox"] | metrics["detect"])]
    rows.insert(0, ["class", "objects", *RATES])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [_line(row, widths) for row in rows]
    if len(classes) > MOST_ROWS:
        lines.insert(-1, f"({len(classes) - MOST_ROWS:,} more are in the report)")
    return "\n".join(lines)


def _cells(figures: dict[str, Any]) -> list[str]:
    name = "".join(filter(str.isprintable, figures["name"]))[:LONGEST_NAME]
    rates = ("-" if figures.get(key) is None else f"{figures[key]:.3f}" for key in RATES)
    return [name, f"{figures['objects']:,}", *rates]


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    numbers = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
    return "  ".join([cells[0].ljust(widths[0]), *numbers])
