"""`Detector`: what it takes, what it gives, and which detections it reports."""

import io
import pickle
import struct
import zlib
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from ovd_manifests.errors import UserError
from ovd_trainer import Detector
from ovd_trainer.inference.overlaps import iou
from ovd_trainer.models.base import Detections
from tests.trainer.samples import NAMES, paint, random_records

RECORDS = random_records(5, captions=0, seed=1)  # what `trained` has memorised


def painted(number=0):
    return Image.open(io.BytesIO(paint(RECORDS[number]))).copy()


@pytest.fixture(scope="module")
def detector(trained):
    return Detector(trained)


def test_by_default_each_object_gets_one_box_with_its_trained_class(detector):
    assert sorted(detector.classes) == sorted({item.names[0] for each in RECORDS for item in each.objects})
    for number, record in enumerate(RECORDS):
        found = sorted(detector.detect(painted(number)), key=lambda each: each.bbox)
        assert [each.query for each in found] == [item.names[0] for item in record.objects]
        for each, item in zip(found, record.objects, strict=True):
            assert iou(np.array([each.bbox]), np.array([item.bbox])) > 0.5


def test_one_label_for_trained_classes_but_free_text_may_share(trained):
    detector = Detector(trained, ["test.detections=100"])
    queries = [*detector.classes, "a patch"]

    def sharing(**options):
        found = detector.detect(painted(), queries, 0, **options)
        return {frozenset((a.query, b.query)) for a in found for b in found if a.bbox == b.bbox and a != b}

    assert sharing() and all("a patch" in pair for pair in sharing())
    assert not sharing(one_label=True)
    assert frozenset(queries[:2]) in sharing(one_label=False)


def test_every_form_of_an_image_gives_the_same_boxes(detector, tmp_path):
    picture = painted()
    array = np.array(picture)
    planes = torch.from_numpy(array).permute(2, 0, 1)
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = tmp_path / "turned.png"
    picture.transpose(Image.Transpose.ROTATE_90).save(turned, exif=exif)
    expected = detector.detect(picture)
    forms = [array, array / 255, array.astype(np.uint16) * 257, planes, planes / 255, picture.convert("RGBA")]
    forms += [turned, str(turned), turned.read_bytes(), Image.open(turned), detector.detect(turned).image]
    assert expected and all(detector.detect(each) == expected for each in forms)


def deep_colour_png(values):
    """Pillow cannot write one."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


@pytest.mark.parametrize("bits", [12, 16])
def test_a_deep_image_looks_the_same_open_as_by_its_path(detector, tmp_path, bits):
    values = np.array(painted()).astype(np.uint16) << (bits - 8)
    Image.fromarray(values[..., 0]).save(tmp_path / "grey.png")
    (tmp_path / "colour.png").write_bytes(deep_colour_png(values))
    for name, expected in (("grey.png", painted().getchannel(0).convert("RGB")), ("colour.png", painted())):
        for image in (tmp_path / name, Image.open(tmp_path / name)):
            assert np.array_equal(detector.detect(image).image, expected)


def test_lists_batches_and_streams_give_each_images_own_result(detector, tmp_path):
    pictures = [painted(number % 5) for number in range(9)]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    alone = [detector.detect(each) for each in pictures]
    batch = np.stack([pictures[0], pictures[2]])
    for results, expected in (
        (detector.detect(pictures), alone),
        (list(detector.stream(tmp_path)), alone),
        (list(detector.stream(iter(pictures))), alone),
        (detector.detect(batch), [alone[0], alone[2]]),
    ):
        for result, own in zip(results, expected, strict=True):
            assert result.xyxy == pytest.approx(own.xyxy, abs=0.02)
    assert detector.detect([]) == []


def test_an_animation_is_never_taken_for_its_first_frame(detector, tmp_path):
    painted(0).save(tmp_path / "a.gif", save_all=True, append_images=[painted(2), painted(4)])
    assert [len(each) for each in detector.stream(tmp_path / "a.gif")] == [
        len(RECORDS[number].objects) for number in (0, 2, 4)
    ]
    with pytest.raises(UserError, match="several frames"):
        detector.detect(tmp_path / "a.gif")


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((5, 7, 9)), r"shape \(5, 7, 9\)"),
        (torch.linspace(-2, 2, 3 * 64).view(3, 8, 8), "leave out any normalisation"),
        (np.full((8, 8), np.nan), "values run from"),
        (None, "and not NoneType"),
        ("nowhere.jpg", "nowhere.jpg: no such file"),
    ],
)
def test_what_is_no_image_gets_a_message(detector, image, message):
    with pytest.raises(UserError, match=message):
        detector.detect(image)


@pytest.mark.parametrize("number", [0, 4])
def test_a_result_as_arrays_for_supervision_and_in_a_notebook(detector, number):
    result = detector.detect(painted(number), NAMES)
    converted = result.to_supervision()
    assert len(converted) == len(result) == len(RECORDS[number].objects)
    assert converted.xyxy == pytest.approx(np.reshape([each.xyxy for each in result], (-1, 4)), abs=0.01)
    assert [NAMES[each] for each in converted.class_id] == list(converted["class_name"])
    assert list(converted["class_name"]) == [each.query for each in result]
    assert Image.open(io.BytesIO(result._repr_jpeg_())).size == painted(number).size
    assert pickle.loads(pickle.dumps(result)).queries == tuple(NAMES)


def test_a_crowded_picture_is_not_cut_off_at_the_recipes_limit(trained, monkeypatch):
    def thirty_objects(images, texts, limit, masks):
        lefts = 3 * torch.arange(min(30, limit))
        boxes = torch.stack([lefts, 0 * lefts, lefts + 2, 0 * lefts + 9], dim=1).float()
        return [Detections(boxes, torch.ones(len(boxes)), 0 * lefts)]

    for overrides, expected in (([], 30), (["test.detections=4"], 4), (["test.detections=10"], 10)):
        detector = Detector(trained, overrides)
        monkeypatch.setattr(detector.model, "detect", thirty_objects)
        assert len(detector.detect(painted())) == expected


def bright_patches(images, texts, limit, masks):
    """A perfect detector of white rectangles, which is blind to those under three pixels across."""
    found = []
    for pixels in images.pixels.numpy():
        spans = ndimage.find_objects(ndimage.label(pixels[..., 0] > 127)[0])
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in spans]).float().reshape(-1, 4)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= 3).all(dim=1)]
        found.append(Detections(boxes, torch.ones(len(boxes)), torch.zeros(len(boxes), dtype=torch.int64)))
    return found


@pytest.mark.parametrize("seed", range(8))
def test_tiles_find_each_object_once_wherever_the_cuts_fall(detector, monkeypatch, seed):
    monkeypatch.setattr(detector.model, "detect", bright_patches)
    rng = np.random.default_rng(seed)
    picture = np.zeros((400, 600), np.uint8)
    true = []
    for left, top in product(range(0, 600, 150), range(0, 400, 200)):
        width, height = rng.choice([8, 12, 40, 100], 2)
        x, y = rng.integers(5, 40, 2) + np.array([left, top])
        picture[y : y + height, x : x + width] = 255
        true.append([x, y, width, height])
    found = detector.detect(picture, "red", 0.5, tile=64)
    overlaps = iou(np.array([each.bbox for each in found]), np.array(true))
    assert len(found) == len(true) and overlaps.max(axis=0).min() > 0.7
    assert len(detector.detect(picture, "red", 0.5)) < len(true)


def test_boxes_in_the_padding_are_not_reported(tiny_owl):
    found = Detector(tiny_owl, ["model.fit=pad"]).detect(painted().resize((96, 40)), "red", 0)
    assert found and all(min(each.bbox[2:]) > 0 for each in found)
