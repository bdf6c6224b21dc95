"""What released versions stored, under tests/released/VERSION. Those files never change.

A checkpoint is kept as its header, and each tensor's name, type and shape. `evaluations` holds what that
version's `evaluate` wrote for those shards, given the weights of `write_released_run`.
"""

import json
import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ovd_manifests.corpus import Corpus
from ovd_manifests.manifest import damaged_files
from ovd_manifests.shards import read_shard
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import HEADER_KEY, Checkpoint
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.training.loop import train
from tests.trainer.open_samples import KINDS, masked_records
from tests.trainer.samples import CPU, embed

RELEASED = Path(__file__).parents[1] / "released" / "1"


def test_shards_and_a_corpus_open_whole():
    store, shards = Store(RELEASED / "shards"), ShardSet(RELEASED / "shards")
    samples = [
        each for name, count in shards.manifest.shards.items() for each in read_shard(store, name, count)
    ]
    assert not damaged_files(store, shards.manifest.files, checksums=True)
    assert [each.record for each in samples] == masked_records(2)
    assert samples[0].embeddings[0].tolist() == embed(samples[0].record.objects[0].captions[0]).tolist()
    assert Corpus(Store(RELEASED / "corpus")).centroids(3)[0].tolist() == embed("crimson").tolist()


def write_released_run(folder, kind):
    """The stored checkpoint's tensors, filled with seeded weights of a sensible size."""
    stored = json.loads((RELEASED / f"{kind}.json").read_text())
    tensors = {}
    for name, (dtype, *shape) in stored["tensors"].items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if not name.startswith("model/"):
            values = np.full(shape, 0.01)
        elif len(shape) > 1:
            values = noise * (2 / math.prod(shape[1:])) ** 0.5
        else:
            values = 0.1 * noise + name.endswith(("weight", "running_var"))
        tensors[name] = torch.tensor(values).to(getattr(torch, dtype))
    if kind == "faster_rcnn":  # or every score would round to 1
        stored["header"]["recipe"]["model"]["logit_scale"] = 5.0
    if kind == "frozen_clip":  # one class is a trained one, and the others are novel
        text = np.load(RELEASED / "shards/prompts.npy")[0].mean(axis=0, dtype=np.float32)
        tensors["model/zero_shot.references"][0] = torch.tensor(text / np.linalg.norm(text))
    path = folder / "checkpoints" / "step-00000001.safetensors"
    path.parent.mkdir(parents=True)
    save_file(tensors, path, {HEADER_KEY: json.dumps(stored["header"])})
    return tensors


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_detects_as_it_did(command, tmp_path, kind):
    """It also replaces the evaluation that the released version left in its folder."""
    write_released_run(tmp_path / "run", kind)
    shutil.copytree(RELEASED / "evaluations" / kind, "out")
    expected = json.loads(Path("out/results.json").read_text())
    assert command("evaluate", "run", "--shards", RELEASED / "shards", "--out", "out") == 0
    found = json.loads(Path("out/results.json").read_text())
    assert len(found) == len(expected) >= 10
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours["image_id"], ours["category_id"]) == (theirs["image_id"], theirs["category_id"])
        assert ours["score"] == pytest.approx(theirs["score"], rel=1e-3, abs=2e-6)
        assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes(tmp_path, kind):
    tensors = write_released_run(tmp_path, kind)
    assert train(
        Checkpoint(tmp_path).recipe(["steps=2"]), ShardSet(RELEASED / "shards"), Store(tmp_path), CPU
    )
    resumed = Checkpoint(tmp_path)
    assert resumed.header.step == 2
    assert {f"model/{name}" for name in resumed.tensors("model")} == {
        n for n in tensors if n.startswith("model/")
    }
