"""Own-crop accuracy and speed for any caption settings. Slow, so not part of `make bench`, and restartable:

python -m benchmarks.quality out/quality-select --objects 400 --set select=clip
"""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch
import typer

from benchmarks.own_crop import GROUP, Judge, choose_items, write_items
from ovd_manifests.captions import captions_name
from ovd_manifests.store import Store
from ovd_pipeline.datasets.spec import load_dataset
from ovd_pipeline.engine.task import Hardware, Task
from ovd_pipeline.jobs.shards import class_means
from ovd_pipeline.jobs.shards.job import run_job

UNIT = 16
POOL = 400  # objects that may be judged; selection's reference crops come only from others


class Captioned(Exception):
    """Carries the finished caption task out of the job, whose other stages do not matter here."""


class OneWorker:
    """Runs the stages in this process, on one GPU or one thread, where it times processor seconds."""

    hardware = Hardware(gpus=int(torch.cuda.is_available()), threads=1, workers=1)

    def __init__(self, caption_units: int) -> None:
        self.caption_units = caption_units

    def run(self, task: Task, units: Sequence[int]) -> None:
        clock = time.perf_counter if self.hardware.gpus else time.process_time
        units = [unit for unit in units if task.name != "captions" or unit < self.caption_units]
        stage = task.build(self.hardware) if units else None
        for unit in units:
            start = clock()
            receipt = stage(unit)
            receipt.seconds = clock() - start
            task.ledger.commit(task.name, unit, receipt)
        if task.name == "captions":
            raise Captioned(task)


def main(
    out: Path,
    objects: Annotated[int, typer.Option(min=UNIT, max=POOL)] = 64,
    overrides: Annotated[list[str] | None, typer.Option("--set")] = None,
    data: Path = Path("data"),
) -> None:
    units = objects // UNIT
    items = choose_items(data, POOL // GROUP)
    seen = Counter()
    judged = {item.key for item in items}
    names = {item.name for item in items}
    for item in choose_items(data, None, size=1):
        if item.key not in judged and item.name in names and seen[item.name] < GROUP:
            items.append(item)
            seen[item.name] += 1
    overrides = [*(overrides or ()), f"unit_objects={UNIT}"]
    options = {"images": [str(items[0].path.parent)]}
    spec = load_dataset(str(write_items(items, out)), overrides=overrides, options=options).spec
    with mock.patch.object(class_means, "choose_references", lambda *_: np.arange(POOL, len(items))):
        try:
            run_job(spec, Store(out / "run"), OneWorker(units), with_captions=True)
        except Captioned as done:
            seconds = sum(receipt.seconds for receipt in done.args[0].receipts()[:units])
    captions = pq.read_table([out / "run" / captions_name(unit) for unit in range(units)])[
        "captions"
    ].to_pylist()
    scores = Judge(items[: len(captions)]).scores(captions)
    groups = scores.reshape(-1, GROUP).mean(axis=1)
    print(
        f"{len(captions)} objects: {len(captions) / seconds:.3f} objects/s for one worker; own-crop accuracy "
        f"{scores.mean():.3f} (standard error over groups {groups.std(ddof=1) / len(groups) ** 0.5:.3f}); "
        f"{np.mean([len(each) == spec.captions_per_object for each in captions]):.1%} have all their captions"
    )


if __name__ == "__main__":
    typer.run(main)
