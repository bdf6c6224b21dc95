"""`export`: weights that stand for their checkpoint, and ONNX models that report what `detect` does."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer import Detector
from ovd_trainer.checkpoint import EXPORTED, Checkpoint
from ovd_trainer.data.batches import pad_images
from ovd_trainer.data.views import plain_view
from ovd_trainer.inference.export import check
from ovd_trainer.inference.export.operators import resizing
from ovd_trainer.models.parts import backbones
from ovd_trainer.training.loop import train
from tests.trainer.open_samples import OFF, open_recipe
from tests.trainer.samples import CPU, paint, random_records, tiny_options, tiny_recipe

ROOT = Path(__file__).parents[2]
PICTURES = [Image.open(io.BytesIO(paint(each))) for each in random_records(5, captions=0, seed=1)]


def groups(folder):
    with safe_open(Path(folder, EXPORTED), "pt") as file:
        return {key.partition("/")[0] for key in file.keys()}  # noqa: SIM118


def test_weights_detect_alike_from_a_folder_a_file_or_the_hub(command, trained, tmp_path, monkeypatch):
    assert command("export", trained, "--format", "weights", "--out", "small") == 0
    assert groups("small") == {"model", "history"}
    assert str(tmp_path.parent).encode() not in Path("small", EXPORTED).read_bytes()

    def download(repository, revision, allow_patterns):
        assert repository == "someone/hats" and EXPORTED in allow_patterns
        return shutil.copytree("small", tmp_path / "snapshot")

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    expected = Detector(trained).detect(PICTURES)
    for name in ("small", f"small/{EXPORTED}", "someone/hats"):
        assert any(expected) and Detector(name).detect(PICTURES) == expected


def test_frozen_weights_are_left_to_the_hub_and_checked_when_they_return(
    command, clip_shards, tmp_path, monkeypatch
):
    recipe = tiny_recipe("steps=1", "model.backbone={pretrained: true, frozen_stages: 3}")
    published = tmp_path / "published" / backbones.WEIGHTS
    published.parent.mkdir()
    weights = backbones.build_backbone(recipe.model.backbone).body.state_dict()
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, published)
    monkeypatch.setattr(backbones.Backbone, "fetch", lambda _: published.parent)
    assert train(recipe, clip_shards, Store("run"), CPU)
    assert command("export", "run") == 0
    stored = " ".join(load_file(Path("out/export-run", EXPORTED)))
    assert "layer4.0.conv1" in stored and "layer3" not in stored
    whole, small = (Checkpoint(name).tensors("model") for name in ("run", "out/export-run"))
    torch.testing.assert_close(small, whole, atol=0, rtol=0)
    options = tiny_options("steps=1")
    assert command("train", "demo", "--shards", clip_shards.url, "--init", "out/export-run", *options) == 0

    save_file({name: tensor.contiguous() + 1 for name, tensor in weights.items()}, published)
    with pytest.raises(UserError, match="not those that it was trained with"):
        Detector("out/export-run")


def test_what_cannot_be_exported_is_refused(command, inputs, trained, tiny_owl):
    assert train(open_recipe("faster_rcnn", *OFF, "steps=1"), inputs[0], Store("run"), CPU)
    assert "only `finetune` and Deformable DETR" in command("export", "run", "--format", "onnx")
    assert "no learnt weights" in command("export", tiny_owl)
    assert "say what to find" in command("export", tiny_owl, "--format", "onnx")
    assert "are for --format onnx" in command("export", trained, "--threshold", 0)
    assert not Path("out").exists()
    Store("own").write("model.onnx", b"mine")
    assert "own/model.onnx is in the way" in command("export", trained, "--format", "onnx", "--out", "own")


@pytest.mark.parametrize("size", [(640, 480), (37, 50), (96, 64), (500, 9), (1, 1)])
def test_the_graph_resizes_and_pads_as_detect_does(size):
    settings = tiny_recipe().test
    noise = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    expected = plain_view(*size, settings.short_side, settings.max_side).render(Image.fromarray(noise))
    session = check.open_session(resizing(settings, ir_version=10).SerializeToString())
    resized, blocks, _, original_size = session.run(None, {"image": noise})
    errors = np.abs(resized[0].astype(int) - expected)
    assert errors.max() <= 1 and errors.mean() < 0.03 and tuple(original_size) == size
    assert np.array_equal(blocks.ravel(), pad_images([resized[0]]).pixels.numpy().ravel())


def assert_alike(outputs, result):
    boxes, scores, labels = outputs
    assert sorted(labels) == sorted(result.class_ids)
    for box, score, label in zip(result.xyxy, result.scores, result.class_ids, strict=True):
        twins = (labels == label) & (np.abs(boxes - box).max(axis=1) < 0.02 * max(result.image.size))
        assert np.abs(scores[twins] - score).min() < 0.03


def test_detr_runs_from_the_documented_example_without_torch(command, trained):
    assert command("export", trained, "--format", "onnx", "--out", "out/hats-onnx") == 0
    assert str(ROOT).encode() not in Path("out/hats-onnx/model.onnx").read_bytes()
    onnx.checker.check_model("out/hats-onnx/model.onnx")
    detector = Detector(trained)
    session = onnxruntime.InferenceSession("out/hats-onnx/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["queries"]) == detector.classes
    for picture in [*PICTURES, PICTURES[0].resize((301, 200)), PICTURES[1].resize((500, 9))]:
        assert_alike(session.run(None, {"image": np.asarray(picture)}), detector.detect(picture))

    PICTURES[0].save("photo.jpg", quality=100, subsampling=0)
    example = re.search(r"```python\n(import json\n.*?)```", (ROOT / "docs/detection.md").read_text(), re.S)[
        1
    ]
    script = f"import sys; sys.modules.update(torch=None, ovd_trainer=None)\n{example}"
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert len(example.splitlines()) <= 10
    names = [line.split()[0] for line in printed.splitlines()]
    assert names and names == [each.query for each in detector.detect("photo.jpg")]


def test_finetune_takes_any_queries_as_an_input(command, tuned):
    assert command("export", tuned, "--format", "onnx", "--query-input", "--out", "onnx") == 0
    detector = Detector(tuned)
    session = onnxruntime.InferenceSession("onnx/model.onnx")
    assert np.load("onnx/queries.npy") == pytest.approx(detector.onnx_queries(), abs=1e-6)
    found = 0
    for queries in (["green"], ["zebra", "Red", "green", "a thing"]):
        for picture in [*PICTURES, PICTURES[0].resize((200, 120)), PICTURES[1].resize((7, 300))]:
            picture = picture.resize(np.maximum(1, np.array(picture.size) * 96 // max(picture.size)).tolist())
            result = detector.detect(picture, queries)
            inputs = {"image": np.asarray(picture), "queries": detector.onnx_queries(queries)}
            assert_alike(session.run(None, inputs), result)
            found += len(result)
    assert found


def test_the_check_notices_wrong_missing_and_extra_boxes(trained):
    detector = Detector(trained)
    result = detector.detect(PICTURES[0])
    right = (result.xyxy, result.scores, result.class_ids)

    def agreement(outputs):
        session = type("Session", (), {"run": lambda *_: outputs})()
        return check.check(session, detector.search(), PICTURES[:1])

    assert agreement(right) == (2 * len(result), 2 * len(result))
    extra = [np.concatenate(each) for each in zip(right, (right[0] + 9, *right[1:]), strict=True)]
    for wrong in ((right[0] + 3, *right[1:]), [each[:0] for each in right], extra):
        with pytest.raises(UserError, match="nothing was written"):
            agreement(wrong)
