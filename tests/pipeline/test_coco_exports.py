import json
import math
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ovd_manifests.errors import UserError
from ovd_pipeline.datasets.plan import make_plan
from tests.pipeline.helpers import (
    boxes,
    coco,
    image_bytes,
    picture,
    read,
    reasons,
    spec_of,
    write,
    write_coco,
)

CLEAN = [("cup", (4, 6, 20, 24)), ("traffic light", (11, 6, 20, 25))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_unicode_encoding_reads_alike(tmp_path, encoding):
    content = coco(1, names=("café", "交通灯"))
    path = write_coco(tmp_path, content)
    write(path, json.dumps(content, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode(encoding))
    assert [name for name, _ in boxes(read(path)[0])] == ["café", "交通灯"]
    assert read(tmp_path) == read(path)


def test_boxes_in_fractions_are_refused(tmp_path):
    content = coco()
    for item in content["annotations"]:
        item["bbox"] = [value / 64 for value in item["bbox"]]
    with pytest.raises(UserError, match="fractions of their images"):
        read(write_coco(tmp_path, content), with_captions=False)


def test_ids_are_opaque_and_numbers_may_be_text(tmp_path):
    content = coco(1)
    content["images"][0]["id"] = "a.b/c"
    for item in content["annotations"]:
        item |= {"image_id": "a.b/c", "id": 7, "category_id": str(item["category_id"])}
        item["bbox"] = [str(value) for value in item["bbox"]]
    (record,), _ = read(write_coco(tmp_path, content))
    assert (record.id, boxes([record]), [item.id for item in record.objects]) == (
        "a.b/c",
        CLEAN,
        ["7", "7#2"],
    )


def test_roboflow_splits_and_phantom_parent(tmp_path):
    for split, images in (("train", 3), ("valid", 1)):
        content = coco(images, names=("gear", "gear", "vest"))
        content["categories"][0]["supercategory"] = "none"
        for category in content["categories"][1:]:
            category["supercategory"] = "gear"
        for item in content["annotations"]:
            item["category_id"] = 1
        write_coco(tmp_path / split, content, "_annotations.coco.json")
    assert [c.id for c in make_plan(spec_of(tmp_path), True).classes] == ["1", "2"]
    assert [len(read(tmp_path, split=split)[0]) for split in (None, "valid", "val")] == [3, 1, 1]
    with pytest.raises(UserError, match=r"no single 'test' split.*train, valid"):
        read(tmp_path, split="test")


def test_cvat_layout_and_tilted_boxes(tmp_path):
    content = coco(1)
    content["annotations"][0] |= {
        "bbox": [20, 15, 20, 10],
        "attributes": {"rotation": 30.0},
        "segmentation": [],
    }
    write(tmp_path / "annotations" / "instances_default.json", content)
    write(tmp_path / "images" / "default" / "0.jpg", image_bytes(picture()))
    turn = np.array([[math.sqrt(3) / 2, -0.5], [0.5, math.sqrt(3) / 2]])
    corners = np.array([[-10, -5], [10, -5], [10, 5], [-10, 5]]) @ turn.T + (30, 20)
    assert boxes(read(tmp_path)[0])[0][1] == pytest.approx(
        [*corners.min(0), *np.ptp(corners, axis=0)], abs=1e-3
    )


@pytest.mark.parametrize(
    "written",
    [
        "images\\1f-é t.jpg",
        "C:\\Users\\me\\export\\images\\1f-é t.jpg",
        "../../../label-studio/media/upload/3/1f-é t.jpg",
        "/data/local-files/?d=photos/1f-%C3%A9%20t.jpg",
        "1F-É T.JPG",
        unicodedata.normalize("NFD", "1f-é t.jpg"),
    ],
)
def test_label_studio_paths(tmp_path, written):
    content = coco(1)
    content["images"][0]["file_name"] = written
    write(tmp_path / "result.json", content)
    write(tmp_path / "notes.json", {"info": {}})
    write(tmp_path / "images" / "1f-é t.jpg", image_bytes(picture()))
    assert boxes(read(tmp_path)[0]) == CLEAN


def test_nothing_outside_the_dataset_is_read(tmp_path):
    secret = write(tmp_path / "private" / "secret.jpg", image_bytes(picture()))
    content = coco(4)
    path = write_coco(tmp_path / "set", content)
    content["images"][1]["file_name"], content["images"][2]["file_name"] = (
        "../private/secret.jpg",
        str(secret),
    )
    (tmp_path / "set" / "3.jpg").unlink()
    (tmp_path / "set" / "3.jpg").symlink_to(secret)
    records, skips = read(write(path, content), "max_missing=1")
    assert [record.id for record in records] == ["0"]
    assert reasons(skips)["3", None] == "image linked from outside the dataset"
    assert len(read(path, images=[str(secret.parent)])[0]) == 4


def test_a_name_that_fits_two_files_is_not_guessed(tmp_path):
    path = write_coco(tmp_path)
    for folder in ("a", "b"):
        write(tmp_path / folder / "0.jpg", image_bytes(picture()))
    (tmp_path / "0.jpg").unlink()
    assert reasons(read(path)[1])["0", None] == "ambiguous image name"


@pytest.mark.parametrize(
    ("name", "namesake"), [("0.jpg", "Validation/0.jpg"), ("cam1/0.jpg", "Train/cam2/0.jpg")]
)
def test_a_missing_image_is_not_replaced_by_a_namesake(tmp_path, name, namesake):
    content = coco(2)
    content["images"][0]["file_name"], content["images"][1]["file_name"] = name, "cam1/1.jpg"
    write(tmp_path / "annotations" / "instances_Train.json", content)
    for path in (namesake, "Train/cam1/1.jpg"):
        write(tmp_path / "images" / path, image_bytes(picture()))
    assert reasons(read(tmp_path)[1])["0", None] == "missing image"


def test_a_damaged_exif_block_is_ignored(tmp_path):
    path = write_coco(tmp_path, coco(1))
    picture().save(tmp_path / "0.jpg", "PNG", exif=b"Exif\0\0not a TIFF header")
    assert boxes(read(path)[0]) == CLEAN


def test_names_that_match_no_file_get_an_example_of_each(tmp_path):
    path = write(tmp_path / "a.json", coco(6))
    write(tmp_path / "photos" / "IMG_1.jpg", image_bytes(picture()))
    with pytest.raises(UserError, match=r"(?s)6 of 6 images.*0\.jpg.*photos/IMG_1\.jpg.*--images"):
        read(path)


def test_bad_records_are_skipped_with_their_reasons(tmp_path):
    content = coco(6, objects=1, names=("cup", " _ "))
    extra = [
        {"id": "flat", "bbox": [1, 1, 0, 5]},
        {"id": "none", "bbox": None},
        {"id": "NaN", "bbox": [math.nan, 1, 5, -math.inf]},
        {"id": "away", "bbox": [70, 1, 5, 5]},
        {"id": "over", "bbox": [-4, 40, 14, 20]},
        {"id": "crowd", "bbox": [1, 1, 5, 5], "iscrowd": 1},
        {"id": "lost", "bbox": [1, 1, 5, 5], "image_id": 99},
        {"id": "what", "bbox": [1, 1, 5, 5], "category_id": 99},
    ]
    content["annotations"] += [{"image_id": 0, "category_id": 0} | item for item in extra]
    path = write_coco(tmp_path, content)
    write(tmp_path / "2.jpg", b"")
    write(tmp_path / "3.jpg", b"<html>404</html>")
    write(tmp_path / "4.jpg", image_bytes(picture())[:-60])
    (tmp_path / "5.jpg").unlink()
    with pytest.raises(UserError, match="only 4 of 13 objects are usable; degenerate box: 3"):
        read(path)
    records, skips = read(path, "max_lost=1")
    assert boxes(records) == [("cup", (4, 6, 20, 24)), ("cup", (0, 40, 10, 8)), ("cup", (1, 1, 5, 5))]
    assert [record.id for record in records] == ["0", "1"]
    found = reasons(skips)
    assert [found[str(n), None] for n in (2, 3, 4, 5)] == [
        "empty image",
        "unreadable image",
        "truncated image",
        "missing image",
    ]
    assert [found["0", key] for key in ("flat", "none", "away", "what")] == [
        "degenerate box",
        "degenerate box",
        "box outside the image",
        "unknown class",
    ]
    assert found["0", "NaN"] == "degenerate box"
    assert (found["1", "1"], found["99", "lost"]) == ("blank name", "unknown image")
    assert [
        item.id for item in read(path, "max_lost=1", with_captions=False)[0][0].objects if item.crowd
    ] == ["crowd"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [],\n "annotations": [}', r"bad\.json, line 2, column 1\d"),
        ('{"images": [{"id": 1', r"bad\.json, line 1.*truncated"),
        ('{"images": [{}], "annotations": [], "categories": []}', r"bad\.json.*`id`.*images\[0\]"),
        ("", r"bad\.json"),
    ],
)
def test_malformed_json_names_the_file_and_place(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / "bad.json", text))


@pytest.mark.parametrize(
    ("size", "box", "setting", "orientation"),
    [
        ((48, 64), [2, 2, 9, 9], "auto", 6),
        ((64, 48), [2, 2, 9, 9], "auto", 1),
        ((64, 48), [2, 50, 9, 9], "auto", 6),
        ((64, 48), [2, 2, 9, 9], "apply", 6),
        ((48, 64), [2, 2, 9, 9], "ignore", 1),
    ],
)
def test_exif_follows_the_frame_that_the_boxes_were_drawn_in(tmp_path, size, box, setting, orientation):
    content = coco(1, objects=1)
    content["images"][0] |= {"width": size[0], "height": size[1]}
    content["annotations"][0]["bbox"] = box
    path = write_coco(tmp_path, content)
    write(tmp_path / "0.jpg", image_bytes(picture(), orientation=6))
    (record,), _ = read(path, f"exif={setting}")
    assert (record.orientation, record.width, boxes([record])) == (
        orientation,
        48 if orientation == 6 else 64,
        [("cup", tuple(box))],
    )


def test_names_map_labels_to_phrases(tmp_path):
    write_coco(tmp_path / "set", coco(1, names=("0", "NO-Hardhat")))
    manifest = write(tmp_path / "my.yaml", "annotations: set\nnames: {0: helmet, NO-Hardhat: bare head}\n")
    assert [name for name, _ in boxes(read(manifest)[0])] == ["helmet", "bare head"]
    with pytest.raises(UserError, match="class 'hat'"):
        read(manifest, "names.hat=cap")


def test_limits(tmp_path):
    with pytest.raises(UserError, match="over 300 characters"):
        read(write_coco(tmp_path / "name", coco(names=["a" * 301])))
    with pytest.raises(UserError, match="20,001 objects"):
        read(write_coco(tmp_path / "objects", coco(1, objects=20_001)))
    path = write_coco(tmp_path / "pixels")
    write(tmp_path / "pixels" / "0.jpg", image_bytes(Image.new("1", (13_000, 12_000)), "PNG"))
    assert reasons(read(path)[1])["0", None] == "image too large"


@given(
    st.lists(st.lists(st.floats(-100, 100), min_size=4, max_size=4), min_size=1, max_size=6),
    st.text(max_size=9),
)
def test_every_object_is_inside_its_image_or_counted(tmp_path_factory, bboxes, name):
    content = coco(1, len(bboxes), names=[name])
    for item, bbox in zip(content["annotations"], bboxes, strict=True):
        item["bbox"] = bbox
    content["annotations"].append({"image_id": 0, "category_id": 0, "bbox": [2, 2, 9, 9]})
    records, _ = read(write_coco(tmp_path_factory.mktemp("set"), content), "max_lost=1", "sizes=ignore")
    for _, (x, y, width, height) in boxes(records):
        assert min(x, y) > -1e-5 and min(width, height) >= 1 and x + width < 64.001 and y + height < 48.001


@pytest.mark.parametrize("counts", [None, [10, 5000], [-1, 4], [0.5]])
def test_run_lengths_are_whole_numbers_that_fit(tmp_path, counts):
    content = coco(1)
    content["annotations"][0]["segmentation"] = mask = {"size": [48, 64], "counts": [100.0, 20.0]}
    (record,) = read(write_coco(tmp_path / "floats", content))[0]
    assert repr(record.objects[0].segmentation["counts"]) == "[100, 20]"
    mask["counts"] = counts
    with pytest.raises(UserError, match=r"the segmentation of annotation .* is invalid"):
        read(write_coco(tmp_path / "bad", content))
