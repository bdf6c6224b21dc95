"""Inputs that could pass for something else: each is read rightly, or refused with its cause."""

import base64
import math
import zipfile

import pytest

from ovd_manifests.errors import UserError
from ovd_pipeline.datasets import image_files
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

PHOTO = image_bytes(picture())  # 64x48
CUP = [("cup", (24, 12, 16, 24))]
LINE = "0 0.5 0.5 0.25 0.5"
CORNERS = "<xmin>25</xmin><ymin>13</ymin><xmax>40</xmax><ymax>36</ymax>"


def files(folder, contents):
    for name, content in contents.items():
        write(folder / name, content)
    return folder


def voc(inside=f"<bndbox>{CORNERS}</bndbox>"):
    return f"<annotation><object><name>cup</name>{inside}</object></annotation>"


def yolo(folder, lines):
    return files(folder, {"classes.txt": "cup", "a.jpg": PHOTO, "a.txt": lines})


def one_annotation(folder, fields):
    content = coco(1, objects=1)
    content["annotations"][0] |= fields
    return write_coco(folder, content)


def rounded(dataset, **options):
    return [(name, tuple(round(v, 2) for v in box)) for name, box in boxes(read(dataset, **options)[0])]


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [24, 12, 40, 36], "bbox_mode": 0},
        {"bbox": [24, 12, 16, 24], "bbox_mode": "BoxMode.XYWH_ABS"},
        {"bbox": [40, 36, -16, -24]},
        {"bbox": [20, 16, 24, 16], "attributes": {"rotation": "90"}},
        {"bbox": [0, 0, 0, 0], "segmentation": [[24, 12, 40, 20, 30, 36]]},
        {
            "bbox": None,
            "segmentation": {"size": [48, 64], "counts": [24 * 48 + 12, *[24] * 31, 24 * 48 + 12]},
        },
    ],
)
def test_each_way_to_write_a_coco_box(tmp_path, fields):
    assert rounded(one_annotation(tmp_path, fields)) == CUP


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bbox_mode": 4}, "bbox_mode"),
        ({"bbox": [1, 2, 3, 4, 30]}, "5 numbers"),
        ({"angle": 0.5}, "angle"),
        ({"bbox": [1, 2, 0, 0]}, "no objects are left; degenerate box: 1"),
        ({"category_id": 9}, "unknown class: 1"),
    ],
)
def test_coco_boxes_that_are_not_understood(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        read(one_annotation(tmp_path, fields))


def test_category_ids_that_count_from_another_number(tmp_path):
    content = coco()
    for item in content["annotations"]:
        item["category_id"] += 1
    with pytest.raises(UserError, match=r"category_id 3.*shifted by one"):
        read(write_coco(tmp_path, content))


def test_classes_of_one_name_are_one_class(tmp_path):
    path = write_coco(tmp_path, coco(names=("cup", "cup", "mug")))
    assert [each.name for each in make_plan(spec_of(path), True).classes] == ["cup", "mug"]
    assert {item.classes[0] for each in read(path, "names.mug=cup")[0] for item in each.objects} == {0}


def test_two_cameras_pictures_are_not_one_file(tmp_path):
    content = coco(8)
    path = write_coco(tmp_path, content)
    content["images"][0]["file_name"], content["images"][1]["file_name"] = "cam1/0.jpg", "cam2/0.jpg"
    found = reasons(read(write(path, content))[1])
    assert found["0", None] == found["1", None] == "ambiguous image name"


def test_repeated_file_names_cost_no_more_each(tmp_path, monkeypatch):
    calls, path_parts = [], image_files.path_parts
    monkeypatch.setattr(image_files, "path_parts", lambda path: calls.append(path) or path_parts(path))

    def work(count):
        content, folder = coco(count, objects=1), tmp_path / str(count)
        for image in content["images"]:
            write(folder / f"clip{image['id']}" / "frame.jpg", PHOTO)
            image["file_name"] = f"D:/videos/clip{image['id']}/frame.jpg"
        calls.clear()
        plan = make_plan(spec_of(write(folder / "labels.json", content)), True)
        assert [file.name for file in plan.files] == [f"clip{n}/frame.jpg" for n in range(count)]
        return len(calls)

    assert work(80) <= 4.2 * work(20)


@pytest.mark.parametrize(
    "inside",
    [
        "<bndbox><xmin>40</xmin><ymin>36</ymin><xmax>25</xmax><ymax>13</ymax></bndbox>",
        f"<robndbox><cx>32</cx><cy>24</cy><w>24</w><h>16</h><angle>{math.pi / 2}</angle></robndbox>",
        "<polygon><x1>24</x1><y1>12</y1><x2>40</x2><y2>20</y2><x3>30</x3><y3>36</y3></polygon>",
        "<polygon><pt><x>24</x><y>12</y></pt><pt><x>40</x><y>36</y></pt></polygon>",
    ],
)
def test_each_way_to_write_a_voc_box(tmp_path, inside):
    assert rounded(files(tmp_path, {"a.jpg": PHOTO, "a.xml": voc(inside)})) == CUP


def test_voc_with_two_boxes_in_an_object_a_declared_encoding_and_a_notebooks_copies(tmp_path):
    text = '<?xml version="1.0" encoding="GBK"?>' + voc(f"<bndbox>{CORNERS}</bndbox>" * 2).replace(
        "cup", "杯"
    )
    contents = {
        "data/a.jpg": PHOTO,
        "labels/a.xml": text.encode("gbk"),
        "labels/.ipynb_checkpoints/a.xml": voc(),
    }
    assert rounded(files(tmp_path, contents)) == [("杯", CUP[0][1])] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (voc(f"<bndbox>{CORNERS}<angle>30</angle></bndbox>"), "<angle>"),
        (voc("<circle><r>3</r></circle>"), "<circle> that is not understood"),
        (voc().replace("25", "25,5"), "decimal comma"),
        (voc().replace("cup", "杯").encode("gbk"), "not UTF-8"),
        (voc(f"<bndbox>{CORNERS}</bndbox><name>pen</name><bndbox>{CORNERS}</bndbox>"), "several <name>s"),
        ("", "is empty"),
    ],
)
def test_voc_that_is_not_understood(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"a\.xml.*{message}"):
        read(files(tmp_path, {"a.jpg": PHOTO, "a.xml": content}))


@pytest.mark.parametrize("after", [" 0.9", " 0.9 1", " 0.9 17", " 0.5 0.4 2 0 0 0"])
def test_yolo_scores_tracks_and_keypoints_are_not_corners(tmp_path, after):
    assert rounded(yolo(tmp_path, LINE + after)) == CUP


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (f"{LINE} 45", "angle"),
        (f"{LINE} 0.5 0.5 0.55 0.45\n{LINE} 0.45 0.5 0.55 0.6", "kpt_shape"),
        ("0 .1 .1 .9 .1 .9 .9\n0 .1 .1 .9 .1 .9 .9 .1", "odd count"),
        (LINE.replace(" ", ","), "commas"),
    ],
)
def test_yolo_lines_that_could_mean_two_things(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        read(yolo(tmp_path, lines))


def test_yolo_scores_before_the_box_are_noticed(tmp_path):
    with pytest.raises(UserError, match="another order"):
        read(yolo(tmp_path, "0 0.97 0.5 0.5 0.25 0.5\n" * 5))


@pytest.mark.parametrize("text", ["", "cup\n\npen", "# my classes\ncup", '"cup"', "cup,\npen"])
def test_a_class_list_holds_only_names(tmp_path, text):
    with pytest.raises(UserError, match=r"classes\.txt .*name on each line"):
        read(files(yolo(tmp_path, LINE), {"classes.txt": text}))


@pytest.mark.parametrize(
    "name", ["{}.txt", "splits/{}_list.txt", "autosplit_{}.txt", "2007_{}.txt", "{}5k.txt"]
)
@pytest.mark.parametrize(("ending", "text"), [("txt", LINE), ("xml", voc())])
def test_split_lists_count_wherever_they_lie(tmp_path, name, ending, text):
    for split, stem in (("train", "a"), ("val", "b")):
        files(tmp_path, {name.format(split): f"{stem}.jpg", f"{stem}.jpg": PHOTO, f"{stem}.{ending}": text})
    write(tmp_path / "classes.txt", "cup")
    found = [[each.file_name for each in read(tmp_path, split=split)[0]] for split in (None, "val")]
    assert found == [["a.jpg"], ["b.jpg"]]


@pytest.mark.parametrize(("ending", "text"), [("txt", LINE), ("xml", voc())])
def test_lists_that_leave_the_training_split_in_doubt(tmp_path, ending, text):
    for stem in "abc":
        files(tmp_path, {f"{stem}.jpg": PHOTO, f"{stem}.{ending}": text, "classes.txt": "cup"})
    files(tmp_path, {"test_notes.txt": "Taken in May.", "all.txt": "a.jpg\nb.jpg\nc.jpg"})
    assert len(read(tmp_path)[0]) == 3
    write(tmp_path / "hats_val.txt", "c.jpg")
    with pytest.raises(UserError, match="no list for training"):
        read(tmp_path)
    files(tmp_path, {"train_fold0.txt": "a.jpg", "train_fold1.txt": "b.jpg"})
    with pytest.raises(UserError, match="train_fold0, train_fold1"):
        read(tmp_path)
    assert [each.file_name for each in read(tmp_path, split="train_fold1")[0]] == ["b.jpg"]


def test_a_listed_path_that_is_absent_is_not_its_namesake_in_training(tmp_path):
    files(tmp_path, {"day/a.jpg": PHOTO, "day/a.xml": voc(), "train.txt": "C:/mine/day/a.jpg"})
    write(tmp_path / "val.txt", "C:/mine/night/a.jpg")
    assert rounded(tmp_path) == CUP
    with pytest.raises(UserError, match=r"night/a\.jpg', which is not there.*train\.txt"):
        read(tmp_path, split="val")


def test_a_file_of_no_known_split_does_not_prefer_the_training_images(tmp_path):
    files(tmp_path, {"images/train/0.jpg": PHOTO, "images/unseen/0.jpg": PHOTO, "held.json": coco(1)})
    with pytest.raises(UserError, match="ambiguous"):
        read(tmp_path / "held.json")


def test_a_folder_of_two_formats_is_not_read_by_half(tmp_path):
    files(yolo(tmp_path, LINE), {"b.jpg": PHOTO, "b.xml": voc()})
    with pytest.raises(UserError, match=r"mixes formats.*a\.txt"):
        read(tmp_path)
    assert [each.id for each in read(tmp_path, "format=voc")[0]] == ["b"]


def test_a_folders_own_class_list_counts(tmp_path):
    files(
        yolo(tmp_path, LINE),
        {"day2/classes.txt": "pen\ncup", "day2/b.jpg": PHOTO, "day2/b.txt": "1" + LINE[1:]},
    )
    assert rounded(tmp_path) == CUP * 2


def test_a_split_beside_the_dataset_is_never_the_training_images(tmp_path):
    config = "train: images\nval: ../holdout/images\nnames: [cup, pen]"
    root = files(tmp_path / "set", {"data.yaml": config, "images/a.jpg": PHOTO, "labels/a.txt": LINE})
    with pytest.raises(UserError, match="holdout"):
        read(root, split="val")
    files(tmp_path / "holdout", {"images/a.jpg": PHOTO, "labels/a.txt": "1" + LINE[1:]})
    assert (rounded(root), rounded(root, split="val")) == (CUP, [("pen", CUP[0][1])])
    assert make_plan(spec_of(root, split="val"), True).split_from == "data.yaml: ../holdout/images"


def test_roboflows_paths_mean_its_own_folders_beside_another_export(tmp_path):
    own = {"train/images/a.jpg": PHOTO, "train/labels/a.txt": LINE}
    files(tmp_path, own | {"train/labels/a.txt": "1" + LINE[1:]})
    assert (
        rounded(files(tmp_path / "set", own | {"data.yaml": "train: ../train/images\nnames: [cup, pen]"}))
        == CUP
    )


def test_label_files_alone_with_label_studios_prefix(tmp_path):
    files(tmp_path, {"set/0a1b2c3d-a.txt": LINE, "photos/a.jpg": PHOTO})
    options = {"images": [str(tmp_path / "photos")]}
    with pytest.raises(UserError, match=r"names\.0=PHRASE"):
        read(tmp_path / "set", **options)
    assert boxes(read(tmp_path / "set", "names.0=cup", **options)[0]) == CUP


def test_most_yolo_images_missing_stops_the_run(tmp_path):
    with pytest.raises(UserError, match="5 of 6 images were not found"):
        read(files(yolo(tmp_path, LINE), {f"{n}.txt": LINE for n in range(5)}))


def test_yaml_that_stands_for_too_much_is_refused(tmp_path):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    texts = {"aliases": f"a0: &a0 [x]\n{aliases}names: *a12", "nested": "names: " + "[" * 5000 + "]" * 5000}
    for message, text in texts.items():
        for first_line in ("train: .", "annotations: ."):
            with pytest.raises(UserError, match=message):
                read(write(yolo(tmp_path, LINE) / "data.yaml", f"{first_line}\n{text}"))


def test_cvat_shapes_and_tracks(tmp_path):
    shapes = """<box label="cup" xtl="20" ytl="16" xbr="44" ybr="32" rotation="90"/><tag label="indoors"/>
        <ellipse label="cup" cx="32" cy="24" rx="8" ry="12"/><polygon label="cup" points="24,12;40,20;30,36"/>
        <mask label="cup" rle="0, 384" left="24" top="12" width="16" height="24"/>
        <points label="tip" points="1,1"/>"""
    text = f'<annotations><image name="a.jpg" width="64" height="48">{shapes}</image></annotations>'
    root = files(tmp_path / "still", {"annotations.xml": text, "images/a.jpg": PHOTO})
    assert rounded(root) == CUP * 4 and [skip.name for skip in read(root)[1]] == ["tip"]
    box = '<box frame="{0}" outside="{0}" xtl="24" ytl="12" xbr="40" ybr="36"/>'
    text = f'<annotations><track label="cup">{box.format(0)}{box.format(1)}</track></annotations>'
    assert (
        rounded(files(tmp_path / "video", {"annotations.xml": text, "images/frame_000000.PNG": PHOTO})) == CUP
    )


def test_label_studio_turns_about_a_corner_and_skips_unlabelled_tasks(tmp_path):
    value = {"x": 62.5, "y": 25, "width": 37.5, "height": 100 / 3, "rotation": 90, "rectanglelabels": ["cup"]}
    region = {"original_width": 64, "original_height": 48}
    tasks = [
        {
            "data": {"image": "/data/upload/1/0a1b2c3d-a.jpg"},
            "annotations": [{"result": [region | {"value": value}]}],
        },
        {
            "data": {"image": "b.jpg"},
            "annotations": [],
            "predictions": [{"result": [region | {"value": value}]}],
        },
    ]
    files(tmp_path, {"project.json": tasks, "a.jpg": PHOTO, "b.jpg": PHOTO})
    assert rounded(tmp_path) == CUP and reasons(read(tmp_path)[1]) == {("2", None): "not labelled"}
    minimal = [{"image": "a.jpg", "id": 1, "label": [region | value]}]
    assert rounded(write(tmp_path / "project.json", minimal)) == CUP


def test_labelme_groups_circles_and_embedded_images(tmp_path):
    parts = [[[24, 12], [30, 12], [30, 20]], [[35, 30], [40, 30], [40, 36]]]
    shapes = [{"label": "cup", "points": points, "group_id": 1, "shape_type": "polygon"} for points in parts]
    shapes.append({"label": "lid", "points": [[20, 20], [23, 24]], "shape_type": "circle"})
    write(
        tmp_path / "a.json",
        {"shapes": shapes, "imagePath": "a.jpg", "imageData": base64.b64encode(PHOTO).decode()},
    )
    assert rounded(tmp_path) == [*CUP, ("lid", (15, 15, 10, 10))]


def test_archives_that_are_cut_or_reach_outside_are_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "export.zip", "w") as archive:
        archive.writestr("../a.txt", LINE)
    with pytest.raises(UserError, match="outside its folder"):
        read(path)
    with pytest.raises(UserError, match="cut short"):
        read(write(path, path.read_bytes()[:-30]))


def test_a_file_name_that_is_not_utf8_is_named(tmp_path):
    files(yolo(tmp_path, LINE), {"caf\udce9.jpg": PHOTO, "caf\udce9.txt": LINE})
    with pytest.raises(UserError, match=r"caf\\xe9\.jpg.*not UTF-8"):
        read(tmp_path)
