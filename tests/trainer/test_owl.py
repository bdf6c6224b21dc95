"""OWL against transformers' own forward pass, and what it promises of any query."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data
from torchvision.ops import box_convert, box_iou

from ovd_corpus.loading import load_encoder
from ovd_corpus.owl_files import owl_folder
from ovd_manifests.errors import UserError
from ovd_trainer import Detector
from ovd_trainer.data.batches import pad_images
from ovd_trainer.models.owl.pretrained import GREY, MEAN, STD
from ovd_trainer.pretrained import open_model
from tests.tiny_models import write_tiny_owl

PUBLISHED = "google/owlvit-base-patch32"


def exact_model(name, *overrides):
    saved = open_model(name)
    return saved.model(saved.recipe(["run.precision=float32", *overrides])).eval()


def reference_outputs(folder, picture, side, names):
    model = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    square = np.full((side, side, 3), GREY, np.float32)
    square[: picture.shape[0], : picture.shape[1]] = picture
    pixels = torch.tensor((square / 255 - MEAN) / STD).float().permute(2, 0, 1)[None]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer([f"a photo of a {name}." for name in names], padding=True, return_tensors="pt")
    return model.from_pretrained(folder)(pixel_values=pixels, interpolate_pos_encoding=True, **tokens)


@pytest.mark.parametrize("kind", ["owlvit", "owlv2"])
@pytest.mark.parametrize("side", [96, 128])
@torch.no_grad()
def test_scores_and_boxes_are_those_of_transformers(tmp_path, kind, side):
    folder = write_tiny_owl(tmp_path, kind)
    picture = np.random.default_rng(0).integers(0, 256, (70, side, 3), np.uint8)
    expected = reference_outputs(folder, picture, side, ["cat", "red bus"])
    model = exact_model(folder, "model.fit=pad")
    images = pad_images([picture])
    queries = model.text.queries(["cat", "red bus"])
    scores, boxes, _ = model.predict(images, model.pretrained(images), queries)
    assert expected.logits.std() > 0.05
    torch.testing.assert_close(scores, expected.logits.sigmoid(), atol=1e-4, rtol=0)
    corners = box_convert(expected.pred_boxes, "cxcywh", "xyxy") * side
    torch.testing.assert_close(boxes[:, :, 0], corners, atol=0.01, rtol=0)
    if kind == "owlv2":
        objectness = expected.objectness_logits[0].sigmoid().sort(descending=True).values
        torch.testing.assert_close(model.propose(images, queries)[0].scores, objectness)


@torch.no_grad()
@pytest.mark.parametrize("fit", ["stretch", "trim"])
def test_an_image_gets_the_same_detections_in_any_company(tiny_owl, fit):
    model = exact_model(tiny_owl, f"model.fit={fit}")
    rng = np.random.default_rng(0)
    small, large = (rng.integers(0, 256, shape, np.uint8) for shape in [(40, 60, 3), (96, 96, 3)])
    queries = model.text.queries(["cat"])
    alone = model.detect(pad_images([small]), queries, 50)[0]
    together = model.detect(pad_images([large, small]), queries, 50)[1]
    torch.testing.assert_close(alone[:3], together[:3])


def test_every_word_of_a_long_query_counts_and_an_endless_one_is_refused(tiny_owl):
    encoder = load_encoder(tiny_owl)
    beginning = "a lamp with a metal pipe and a striped shade in "
    assert len(encoder.tokenize(beginning)) > encoder.positions
    red, blue = encoder.encode([f"{beginning}red", f"{beginning}tan"])
    assert not np.allclose(red, blue, atol=1e-4)
    with pytest.raises(UserError, match="shorten it"):
        encoder.encode([beginning * 3])


def test_a_missing_run_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    with pytest.raises(UserError, match="neither a checkpoint nor a training run"):
        open_model("out/hats")


@pytest.fixture(scope="module")
def published():
    try:
        return owl_folder(PUBLISHED)
    except UserError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))


@torch.no_grad()
def test_the_published_model_finds_what_transformers_finds(published):
    """With the defaults: in int8 on a processor, and stretched to a square."""
    picture = np.array(Image.fromarray(data.coffee()).resize((768, 512), Image.Resampling.BILINEAR))
    names = ["cup", "spoon", "zebra"]
    square = np.array(Image.fromarray(picture).resize((768, 768), Image.Resampling.BICUBIC))
    expected = reference_outputs(published, square, 768, names)
    best_scores, best_patches = expected.logits[0].sigmoid().max(dim=0)
    best_boxes = box_convert(expected.pred_boxes[0, best_patches], "cxcywh", "xyxy") * torch.tensor(
        [768, 512] * 2
    )
    found = Detector(PUBLISHED).detect(Image.fromarray(picture), names, threshold=0.05)
    assert {each.query for each in found} == {"cup", "spoon"}
    for name, score, box in zip(names[:2], best_scores, best_boxes, strict=False):
        own = next(each for each in found if each.query == name)
        assert own.score == pytest.approx(float(score), abs=0.15)
        assert box_iou(box_convert(torch.tensor([own.bbox]), "xywh", "xyxy"), box[None]) > 0.85


def test_an_exclamation_mark_is_text_and_not_padding(published):
    encoder = load_encoder(PUBLISHED)
    assert 0 not in encoder.tokenize("stop!")
