"""Every kind of detector on a GPU: it trains in 16 bits, and then detects as a processor does."""

import numpy as np
import pytest
import torch

from ovd_manifests.store import Store
from ovd_trainer import Detector
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.data.batches import pad_images
from ovd_trainer.data.views import decode
from ovd_trainer.distributed import Ranks
from ovd_trainer.training.loop import train
from tests.trainer.open_samples import KINDS, open_recipe
from tests.trainer.owl_samples import owl_recipe
from tests.trainer.samples import NAMES, paint, random_records
from tests.trainer.test_learning_descriptions import PHRASES, blocks  # noqa: F401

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


def test_descriptions_are_learnt_and_asked_for_on_a_gpu(tiny_owl, blocks, tmp_path):  # noqa: F811
    assert train(owl_recipe(tiny_owl, "steps=4", "run.precision=auto"), blocks, Store(tmp_path), Ranks(GPU))
    picture = paint(random_records(1)[0])
    detectors = (Detector(tmp_path, ["run.precision=float32"], device=device) for device in (GPU, "cpu"))
    on_gpu, on_processor = (each.detect(picture, PHRASES, threshold=0)[0] for each in detectors)
    assert on_gpu.score == pytest.approx(on_processor.score, rel=0.05)
