"""What released versions stored, under tests/released/VERSION. Those files never change.

A checkpoint is kept as its header, and each tensor's name, type and shape.
"""

import json
from pathlib import Path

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


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes(tmp_path, kind):
    stored, path = json.loads((RELEASED / f"{kind}.json").read_text()), tmp_path / "checkpoints"
    tensors = {
        name: torch.full(shape, 0.01).to(getattr(torch, dtype))
        for name, (dtype, *shape) in stored["tensors"].items()
    }
    path.mkdir()
    save_file(tensors, path / "step-00000001.safetensors", {HEADER_KEY: json.dumps(stored["header"])})
    assert train(
        Checkpoint(tmp_path).recipe(["steps=2"]), ShardSet(RELEASED / "shards"), Store(tmp_path), CPU
    )
    resumed = Checkpoint(tmp_path)
    assert resumed.header.step == 2
    assert {f"model/{name}" for name in resumed.tensors("model")} == {
        n for n in tensors if n.startswith("model/")
    }
