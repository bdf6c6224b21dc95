"""Train `finetune` with several seeds, and print its test scores beside those of the pretrained model."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.plain_owl import MODEL
from benchmarks.seeded_runs import Folder, detect_in, figures, fit_of, train_seeds
from ovd_manifests.cli import Overrides
from ovd_trainer.data.shard_set import ShardSet

SHOWN = ("AP", "AP50", "AP50_base", "AP50_novel", "top1")


def table(
    shards: Folder,
    test_shards: Annotated[list[str], typer.Option(metavar="DIR", help="Repeat it for several sets.")],
    val_shards: Annotated[str | None, typer.Option(metavar="DIR")] = None,
    out: Folder = "out/finetune-seeds",
    seeds: int = 3,
    overrides: Overrides = None,
) -> None:
    tests = list(map(ShardSet, test_shards))
    validation = ShardSet(val_shards) if val_shards else None
    runs = train_seeds(Path(out), overrides or [], seeds, ShardSet(shards), validation)
    fit = fit_of(overrides or [])
    scores = [list(map(figures, detect_in(name, tests, fit), tests)) for name in (MODEL, *runs)]
    print("| Set | Figure | Pretrained | Tuned: mean ± standard deviation |\n| --- | --- | --- | --- |")
    for test, before, *after in zip(tests, *scores, strict=True):
        for name in SHOWN:
            if (pretrained := before.get(name)) is not None:
                values = 100 * np.array([each[name] for each in after])
                tuned = f"{values.mean():.1f} ± {values.std(ddof=1):.1f}"
                print(f"| {Path(test.url).name} | {name} | {100 * pretrained:.1f} | {tuned} |")


if __name__ == "__main__":
    typer.run(table)
