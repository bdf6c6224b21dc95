"""A stage as the runner sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol

from ovd_manifests.errors import UserError
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.resources import Hardware, Needs


class Stage(Protocol):
    """Built once in each worker, where it may load a model.

    If it has `fast_paths`, the user is told of those that were bypassed, and the manifest records all.
    """

    def __call__(self, unit: int) -> Receipt: ...


@dataclass
class Task:
    name: str
    noun: str  # what the progress bar counts
    sizes: Sequence[int]  # how many of those each unit has
    build: Callable[[Hardware], Stage]  # pickled to each worker
    ledger: Ledger
    before_retry: Callable[[int], None] | None = None  # runs in a worker, for a unit that lost its last one
    needs: Needs = field(default_factory=Needs)
    # An earlier task, and which of its units each of these reads. Job arrays go by it.
    reads: tuple["Task", Callable[[int], range]] | None = None

    def unfinished(self) -> list[int]:
        finished = self.ledger.receipts(self.name)
        return [unit for unit in range(len(self.sizes)) if unit not in finished]

    def receipts(self) -> list[Receipt]:
        return list(self.ledger.receipts(self.name).values())


def build_stage(module: str, name: str, *arguments: Any) -> Stage:
    """Builds a stage by its name, so that only the workers import its module, and torch with it."""
    return getattr(import_module(module), name)(*arguments)


def all_receipts(task: Task) -> list[Receipt]:
    """Of a task that has been run to its end."""
    receipts = task.receipts()
    if len(receipts) < len(task.sizes):
        raise UserError(
            f"files went missing from {task.ledger.out.show()} during the run: rerun to make them again"
        )
    return receipts


def what_ran(receipts: dict[str, list[Receipt]]) -> dict[str, dict[str, list[str]]]:
    """`Manifest.ran`, from each task's receipts."""
    ran: dict[str, dict[str, list[str]]] = {}
    for task, each in receipts.items():
        for name, value in sorted({item for receipt in each for item in receipt.ran.items()}):
            ran.setdefault(task, {}).setdefault(name, []).append(value)
    return ran


def unit_sizes(total: int, size: int) -> list[int]:
    return [min(size, total - start) for start in range(0, total, size)]


def even_unit_size(total: int, most: int, workers: int, least: int = 1) -> int:
    """The largest size up to `most` that gives every worker as many units as the next."""
    units = max(1, -(-total // (most * workers))) * workers
    return max(least, -(-total // units))
