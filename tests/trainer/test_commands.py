import json
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert, box_iou

from ovd_manifests.errors import UserError
from ovd_manifests.settings import bundled_names
from ovd_trainer import Detector
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.history import History, image_fingerprints
from ovd_trainer.recipe import load_recipe
from tests.tiny_models import write_tiny_clip
from tests.trainer.samples import NAMES, paint, random_records, write_shards


def test_evaluation_embeds_names_itself_and_reports_overlap(command, trained, tmp_path, capsys):
    # These shards' own prompts come from another encoder, and would score nothing.
    records = random_records(5, captions=0, seed=1) + random_records(10)[9:]
    shards = write_shards(
        tmp_path / "val", records, novel=[records[0].objects[0].names[0]], benchmark="ov_coco"
    )
    assert command("evaluate", trained, "--shards", shards.url) == 0
    (path,) = tmp_path.glob("out/eval-*-val/metrics.json")
    metrics, printed = json.loads(path.read_text()), capsys.readouterr().out
    assert min(metrics["bbox"][name] for name in ("AP50", "AP50_novel", "AP50_base")) > 0.7
    assert metrics["overlap"] == {"images": 5, "novel_classes": records[0].objects[0].names}
    assert (
        "5 of these 6 images were trained on" in printed and "1 novel classes had training boxes" in printed
    )
    results = json.loads(path.with_name("results.json").read_text())
    assert {row["image_id"] for row in results} == {1, 2, 3, 4, 5, 10}
    assert {row["category_id"] for row in results} <= {10, 20, 30, 40}


def test_an_image_is_recognised_by_its_coco_id_alone():
    record = msgspec.structs.replace(random_records(1)[0], coco_id="9")
    history = History(set(image_fingerprints(b"one encoding", record)))
    assert history.saw_image(image_fingerprints(b"another", record))
    assert not history.saw_image(image_fingerprints(b"another", msgspec.structs.replace(record, coco_id="8")))


def test_detect_gives_boxes_in_the_upright_originals_pixels(command, trained, tmp_path, capsys):
    record, paths = (
        random_records(5, captions=0, seed=1)[0],
        [tmp_path / "a {x}.png", tmp_path / "b/a {x}.png"],
    )
    paths[0].write_bytes(paint(record))
    paths[1].parent.mkdir()
    exif, large = Image.Exif(), Image.open(paths[0]).resize((288, 192), Image.Resampling.NEAREST)
    exif[0x0112] = 6
    large.transpose(Image.Transpose.ROTATE_90).save(paths[1], exif=exif)

    assert command("detect", trained, *paths, "--query", *NAMES, "--threshold", 0) == 0
    results = json.loads(capsys.readouterr().out)
    assert results == json.loads((tmp_path / "out/detect/detections.json").read_text())
    for result, scale in zip(results, (1, 3), strict=True):
        for item in record.objects:
            best = next(each for each in result["detections"] if each["query"] == item.names[0])
            true = scale * torch.tensor([each.bbox for each in record.objects if each.names == item.names])
            boxes = (box_convert(each, "xywh", "xyxy") for each in (torch.tensor([best["bbox"]]), true))
            assert box_iou(*boxes).max() > 0.5
        with Image.open(result["picture"]) as picture:
            assert picture.size == (result["width"], result["height"]) == (96 * scale, 64 * scale)


def test_detection_from_python_takes_any_text_and_any_picture(trained, tmp_path):
    detector = Detector(trained)
    found = detector.detect(Image.new("L", (1, 300)), "{0} 猫 " + "long " * 100, threshold=0)
    assert len(found) == 10 and all(0 <= x <= x + width <= 1.01 for *_, (x, _, width, _) in found)
    assert detector.detect(Image.new("RGB", (9, 9)), NAMES, threshold=1) == []
    assert np.asarray(detector.draw(Image.new("RGB", (50, 300)), found)).any()
    with pytest.raises(UserError, match="no blank ones"):
        detector.detect(Image.new("RGB", (9, 9)), ["cup", " "])
    (tmp_path / "notes.jpg").write_text("not a picture")
    with pytest.raises(UserError, match=r"notes\.jpg: unreadable image"):
        detector.detect(tmp_path / "notes.jpg", "cup")


def test_a_text_encoder_may_move_but_not_change(trained, tiny_clip, tmp_path):
    picture, moved = Image.new("RGB", (64, 64), "red"), shutil.copytree(tiny_clip, tmp_path / "moved")
    expected = Detector(Checkpoint(trained).url).detect(picture, NAMES, 0)
    assert Detector(trained, text_encoder=str(moved)).detect(picture, NAMES, 0) == expected
    with pytest.raises(UserError, match="was trained with text encoder"):
        Detector(trained, text_encoder=write_tiny_clip(tmp_path / "other", seed=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "'nonsense' is not a file, nor one of the recipes"),
        (["demo", "--set", "optimiser.lr=1"], "unknown setting 'optimiser.lr'"),
        (["demo", "--set", "batch=0"], "`batch`"),
        (["demo", "--set", "model.heads=5"], "`heads` (5) must divide"),
        (["demo", "--set", "model={depth: 3}"], "unknown field `depth`"),
        (["demo", "--val-shards", "nowhere"], "nowhere/manifest.json is missing"),
        (["demo", "--init", "nowhere"], "nowhere is neither a checkpoint"),
        (["demo", "--out", "memory://runs/demo"], "is not a local or mounted folder"),
        (["pcl_vg"], "needs text_encoder ViT-L-14"),
    ],
)
def test_mistakes_get_a_message(command, shards, tmp_path, arguments, message):
    assert message in command("train", *arguments, "--shards", shards.url)
    assert not list(tmp_path.iterdir())


def test_fetch_downloads_only_what_is_not_cached(command, tiny_clip, tmp_path, monkeypatch, capsys):
    downloads, cached = [], tmp_path / "models--timm--test_resnet"

    def download(repository, **_):
        downloads.append(repository)
        for name, text in {"snapshots/abc/model.safetensors": "", "refs/main": "abc"}.items():
            (cached / name).parent.mkdir(parents=True)
            (cached / name).write_text(text)
        return cached / "snapshots/abc"

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    options = ["--set", "model.backbone.name=test_resnet", "--set", f"text_encoder={tiny_clip}"]
    assert command("fetch", "demo", *options) == command("fetch", "demo", *options) == 0
    assert downloads == ["timm/test_resnet"] and tiny_clip in capsys.readouterr().out
    assert "unknown text_encoder" in command("fetch", "demo", *options, "--set", "text_encoder=RN5")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "ovd_trainer", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "evaluate" in done.stdout and "torch" not in done.stderr


@pytest.mark.parametrize(
    "name", [name for name in bundled_names("recipes") if name.startswith(("pcl", "baseline"))]
)
def test_the_papers_recipes(name):
    recipe = load_recipe(name)
    assert (recipe.steps, recipe.batch, recipe.text_encoder, recipe.model.queries) == (
        80_000,
        128,
        "ViT-L-14",
        300,
    )
    assert recipe.labels.mean_prompt == name.startswith("baseline") == (recipe.data.repeat_threshold == 0.001)
    negatives = recipe.negatives.shared_images, recipe.negatives.bank_size, recipe.negatives.sampled_classes
    assert negatives == ((1, 0, 50) if name == "baseline_lvis_base" else (64, 200, 0))
