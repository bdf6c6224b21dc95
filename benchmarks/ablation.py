"""Train `finetune` five ways, and print each one's AP50 with a bootstrap interval over the test images.

Rerun it to continue. Each row adds to the one before it.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ovd_corpus.hardware import default_device
from ovd_manifests.cli import Overrides, new_app, run
from ovd_manifests.corpus import Corpus
from ovd_manifests.store import Store
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.distributed import Ranks
from ovd_trainer.evaluation.files import RESULTS
from ovd_trainer.evaluation.metrics import Outcome, score
from ovd_trainer.inference.finding import Found
from ovd_trainer.recipe import load_recipe
from ovd_trainer.training.additions import OtherInputs
from ovd_trainer.training.loop import train

ROWS = {
    "prompts only": ["labels.captions=0"],
    "pseudo captions": ["labels.captions=4", "labels.require_captions=true"],
    "GOAT and OCC": ["goat.weight=1", "occ.weight=0.1"],
    "caption alignment": ["alignment.batch=4"],
    "NCE": ["nce.weight=0.2"],
}
FIGURES = ("AP50_novel", "AP50_base")
Folder = Annotated[str, typer.Option(metavar="DIR")]
app = new_app(__doc__)


@app.command()
def table(
    shards: Folder,
    val_shards: Folder,
    caption_shards: Folder,
    corpus: Folder,
    out: Folder = "out/ablation",
    resamples: int = 200,
    overrides: Overrides = None,
) -> None:
    training, validation = ShardSet(shards), ShardSet(val_shards)
    others, settings = OtherInputs(ShardSet(caption_shards), Corpus(Store(corpus))), list(overrides or ())
    first, lines = None, ["| | Novel AP50 | Change | Base AP50 | Change |", "| --- " * 5 + "|"]
    for name, added in ROWS.items():
        settings += added
        folder, recipe = Path(out, name.replace(" ", "-")), load_recipe("finetune", settings)
        if not train(recipe, training, Store(folder), Ranks(default_device()), validation, others=others):
            raise typer.Exit(1)
        figures = bootstrap(folder / RESULTS, validation, resamples)
        first = figures if first is None else first
        cells = [
            interval(each[:, column]) for column in range(len(FIGURES)) for each in (figures, figures - first)
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    print("\n".join(lines))


def bootstrap(results: Path, shards: ShardSet, resamples: int) -> np.ndarray:
    """[1 + resamples, figures]: for all images, then for draws with replacement, the same for every run."""
    outcomes, rng = _read_outcomes(results, shards), np.random.default_rng(0)
    draws = [range(len(outcomes)), *rng.integers(len(outcomes), size=(resamples, len(outcomes)))]
    scored = (score([outcomes[row] for row in draw], shards.classes, "ov_coco")["bbox"] for draw in draws)
    return np.array([[each.get(name) for name in FIGURES] for each in scored], float)


def interval(values: Sequence[float]) -> str:
    low, high = 100 * np.nanpercentile(values[1:], [2.5, 97.5])
    return f"{100 * values[0]:.1f} [{low:.1f}, {high:.1f}]"


def _read_outcomes(results: Path, shards: ShardSet) -> list[Outcome]:
    by_image, rows = defaultdict(list), {each.id: row for row, each in enumerate(shards.classes)}
    for each in json.loads(results.read_bytes()):
        by_image[str(each["image_id"])].append([*each["bbox"], each["score"], rows[str(each["category_id"])]])
    records = [sample.record for sample in shards.read(0, shards.images)]
    tables = (np.reshape(by_image[record.id], (-1, 6)) for record in records)
    return [
        Outcome(record, Found(own[:, :4], own[:, 4], own[:, 5].astype(int)))
        for record, own in zip(records, tables, strict=True)
    ]


if __name__ == "__main__":
    run(app)
