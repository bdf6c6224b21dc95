"""Sharing a run's tasks among the parts of a job array, which may run at any times and never wait."""

from collections.abc import Sequence
from typing import NamedTuple

from ovd_manifests.manifest import MANIFEST
from ovd_pipeline.engine.runner import Runner
from ovd_pipeline.engine.task import Task


class Part(NamedTuple):
    number: int  # from 1
    of: int

    def share(self, task: Task) -> range:
        """Consecutive units, so that what a later unit reads mostly comes from one part."""
        units = len(task.sizes)
        return range(units * (self.number - 1) // self.of, units * self.number // self.of)


WHOLE = Part(1, 1)


def run_share(runner: Runner, tasks: Sequence[Task], part: Part) -> bool:
    """Do this part's units of each task in turn. True if that leaves the whole run's units finished."""
    out = tasks[0].ledger.out
    for task in tasks:
        units = _units_for(task, part)
        if part.of > 1 and out.exists(MANIFEST):  # another part has finished the run and cleared its receipts
            return True
        runner.run(task, units)
    return part.of == 1 or not any(task.unfinished() for task in tasks) or out.exists(MANIFEST)


def _units_for(task: Task, part: Part) -> list[int]:
    """A unit that reads the work of several parts falls to whichever of them finishes that work last."""
    own = part.share(task)
    if task.reads is None or part.of == 1:
        return [unit for unit in task.unfinished() if unit in own]
    source, units_read = task.reads
    own_sources = set(part.share(source))
    pending = set(source.unfinished())

    def is_own(unit: int) -> bool:
        return not own_sources.isdisjoint(units_read(unit)) if units_read(unit) else unit in own

    return [unit for unit in task.unfinished() if is_own(unit) and pending.isdisjoint(units_read(unit))]
