"""Run the benchmarks and print a Markdown table."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

NAMES = (
    "captions",
    "embedding",
    "planning",
    "corpus",
    "training",
    "two_stage",
    "detect",
    "commands",
    "extremes",
)


def main(names: Annotated[list[str] | None, typer.Argument()] = None, data: Path = Path("data")) -> None:
    """Run the named benchmarks, or all of them. Real crops and captions come from COCO under --data."""
    if not (data / "coco" / "annotations").is_dir():
        raise typer.BadParameter(f"{data}/coco/annotations is missing; the benchmarks need COCO (DATA=...)")
    print("| Measure | ovdkit | Baseline | | Ratio |\n| --- | --- | --- | --- | --- |")
    for name in names or NAMES:
        for result in import_module(f"benchmarks.{name}").run(data):
            other = result.baseline_value
            against = f"{figure(other)} | {result.value / other:.2f}" if other else " | "
            print(
                f"| {result.name} | {figure(result.value)} {result.unit} | {result.baseline} | {against} |",
                flush=True,
            )


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}"


if __name__ == "__main__":
    typer.run(main)
