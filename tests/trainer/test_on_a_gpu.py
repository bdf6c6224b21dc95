"""Every kind of detector on a GPU: it trains in 16 bits, and then detects as a processor does."""

import numpy as np
import pytest
import torch

from ovd_manifests.store import Store
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.data.batches import pad_images
from ovd_trainer.data.views import decode
from ovd_trainer.distributed import Ranks
from ovd_trainer.training.loop import train
from tests.trainer.open_samples import KINDS, open_recipe
from tests.trainer.samples import NAMES, paint, random_records
from tests.trainer.test_owl_training import owl_recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")


@torch.inference_mode()
def best_scores(saved, device):
    model = saved.model(saved.recipe(["run.precision=float32"])).to(device).eval()
    (record,) = random_records(1)
    images = pad_images([np.array(decode(paint(record), record))]).to(device)
    (found,) = model.detect(images, model.text.queries(NAMES).to(device), 3)
    return found.scores.cpu()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", [*KINDS, "owl added", "owl whole"])
def test_a_detector_trains_on_a_gpu(inputs, tiny_owl, tmp_path, kind, precision):
    shards, others = inputs
    settings = ["steps=4", f"run.precision={precision}"]
    if kind in KINDS:
        recipe = open_recipe(kind, *settings)
        assert train(recipe, shards, Store(tmp_path), Ranks(GPU), shards, others=others)
    else:
        recipe = owl_recipe(tiny_owl, *settings, f"model.tune={kind.removeprefix('owl ')}")
        assert train(recipe, shards, Store(tmp_path), Ranks(GPU), shards)
    saved = Checkpoint(tmp_path)
    assert saved.header.ran["precision"] == precision
    assert all(each.isfinite().all() for each in saved.tensors("model").values())
    torch.testing.assert_close(
        best_scores(saved, GPU), best_scores(saved, torch.device("cpu")), rtol=0.05, atol=1e-4
    )
