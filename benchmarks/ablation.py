"""Train `finetune` on each kind of text, and print what it gains, with 95% intervals.

Rerun it to continue. A top-1 interval is over the test objects, and an AP50 interval over the seeds.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from scipy import stats

from benchmarks.plain_owl import MODEL
from benchmarks.seeded_runs import Folder, detect_in, figures, fit_of, train_seeds
from ovd_manifests.cli import Overrides
from ovd_manifests.corpus import Corpus
from ovd_manifests.store import Store
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.training.additions import OtherInputs

# Captions, GOAT and OCC work through the text space, so they can act only on a class head that learns.
CLASS_HEAD = ["model.describe=false", "model.tune=class_head"]
ROWS = {
    "names": ["model.describe=false"],
    "descriptions": [],
    "class head: names": CLASS_HEAD,
    "class head: captions": [*CLASS_HEAD, "labels={captions: 4, prompts: 4, require_captions: true}"],
    "class head: selected captions": [*CLASS_HEAD, "labels={captions: 1, made_with: {select: clip}}"],
    "class head: descriptions": [*CLASS_HEAD, "labels.descriptions=1"],
    "class head: GOAT": [*CLASS_HEAD, "goat.weight=1"],
    "class head: OCC": [*CLASS_HEAD, "occ.weight=0.1"],
}


def table(
    shards: Folder,
    test_shards: Annotated[str, typer.Option(metavar="DIR", help="With base and novel classes.")],
    described: Annotated[list[str], typer.Option(metavar="DIR", help="FG-OVD's format. Repeat for more.")],
    corpus: Annotated[str, typer.Option(metavar="DIR", help="Embedded with the detector's text tower.")],
    out: Folder = "out/ablation",
    seeds: int = 3,
    overrides: Overrides = None,
) -> None:
    tests = [*map(ShardSet, described), ShardSet(test_shards)]
    others = OtherInputs(corpus=Corpus(Store(corpus)))
    fit = fit_of(overrides or [])
    columns = [*(f"Top-1, {Path(each).name}" for each in described), "Base AP50", "Novel AP50"]
    lines = [
        ["Trained on", *columns],
        ["---"] * (1 + len(columns)),
        ["nothing", *_cells([MODEL], tests, fit)],
    ]
    for name, settings in ROWS.items():
        folder = Path(out, name.replace(":", "").replace(" ", "-"))
        runs = train_seeds(folder, [*settings, *(overrides or ())], seeds, ShardSet(shards), others=others)
        lines.append([name, *_cells(runs, tests, fit)])
        print(*lines[-1], sep="   ", flush=True)
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


def _cells(models: list[str], tests: list[ShardSet], fit: str) -> list[str]:
    *described, boxed = zip(*(detect_in(name, tests, fit) for name in models), strict=True)
    cells = []
    for by_seed in described:
        hits = [[hit for outcome in outcomes for hit in outcome.top_hits] for outcomes in by_seed]
        cells.append(_interval(np.mean(hits, axis=0)))
    scores = [figures(outcomes, tests[-1]) for outcomes in boxed]
    return cells + [
        _interval(np.array([each[name] for each in scores])) for name in ("AP50_base", "AP50_novel")
    ]


def _interval(values: np.ndarray) -> str:
    mean = f"{100 * values.mean():.1f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {100 * stats.sem(values) * stats.t.ppf(0.975, len(values) - 1):.1f}"


if __name__ == "__main__":
    typer.run(table)
