import pytest

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.reports.inspection import inspect_dataset
from tests.pipeline.helpers import boxes, image_bytes, picture, read, reasons, spec_of, write

XML = """<?xml version="1.0" encoding="utf-8"?>
<annotation><filename>before renaming.png</filename><size><width>64</width><height>48</height></size>
<object><name> pottedplant </name><difficult>1</difficult>
  <part><name>leaf</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
  <bndbox><xmin>11.5</xmin><ymin>1</ymin><xmax>30</xmax><ymax>48</ymax></bndbox></object>
</annotation>"""
PLANT = ("potted plant", (10.5, 0, 19.5, 48))
LABELS = "0 0.5 0.5 0.25 0.5\r\n\r\n1 0.25 0.25 0.5 0.25 0.5 0.75\r\n"
YOLO_BOXES = [("hard hat", (24, 12, 16, 24)), ("no", (16, 12, 16, 24))]


def test_voc_devkit_with_split_lists(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for stem in ("a", "b c", "d"):
        write(root / "Annotations" / f"{stem}.xml", XML.encode("utf-8-sig"))
        write(root / "JPEGImages" / f"{stem}.jpg", image_bytes(picture()))
    for name, text in {"train": "a\r\nb c\r\n", "val": "d\n", "cat_train": "a -1\n"}.items():
        write(root / "ImageSets" / "Main" / f"{name}.txt", text)
    records, _ = read(tmp_path)
    assert [record.id for record in records] == ["a", "b c"]
    assert boxes(records) == [PLANT, PLANT] and records[0].objects[0].difficult
    assert [record.id for record in read(root, split="val")[0]] == ["d"]


def test_voc_beside_its_images_in_split_folders(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / split / f"{split}.rf.1.xml", XML)
        write(tmp_path / split / f"{split}.rf.1.jpg", image_bytes(picture()))
    assert [read(tmp_path, split=split)[0][0].id for split in (None, "val")] == ["train.rf.1", "valid.rf.1"]
    write(tmp_path / "train" / "broken.xml", XML[:-30])
    with pytest.raises(UserError, match=r"broken\.xml.*line"):
        read(tmp_path)


def test_real_voc(shared_data):
    records, skips = read(shared_data / "voc")
    objects = [item for record in records for item in record.objects]
    assert (len(records), len(objects), sum(item.difficult for item in objects), skips) == (100, 273, 38, [])


@pytest.mark.parametrize(
    ("config", "images", "labels"),
    [
        (
            "train: ../train/images\nval: ../valid/images\nnames: ['hard_hat', no]",
            "train/images",
            "train/labels",
        ),
        (
            "path: C:\\sets\\mine\ntrain: images\\train\nnames:\n  0: hard hat\n  1: no",
            "images/train",
            "labels/train",
        ),
        ("train: list.txt\nnames: [hard hat, no]", "images/train", "labels/train"),
    ],
)
def test_yolo_layouts(tmp_path, config, images, labels):
    write(tmp_path / "data.yaml", config.encode("utf-8-sig"))
    write(tmp_path / "list.txt", "data/images/train/a.1.png\r\n./images/train/b.jpg\r\n")
    write(tmp_path / images / "a.1.png", image_bytes(picture(), "PNG"))
    write(tmp_path / images / "b.jpg", image_bytes(picture()))
    write(tmp_path / labels / "a.1.txt", LABELS)
    write(tmp_path / labels / "gone.txt", "0 0.5 0.5 0.1 0.1")
    for dataset in (tmp_path, tmp_path / "data.yaml"):
        records, skips = read(dataset)
        assert (len(records), boxes(records)) == (2, YOLO_BOXES)
        assert list(reasons(skips).values()) == ["missing image"]


def test_yolo_with_a_class_list_and_a_turned_photo(tmp_path):
    write(tmp_path / "classes.txt", "hard hat\r\nno\r\n")
    write(tmp_path / "notes.json", {"categories": []})
    write(tmp_path / "images" / "a.jpg", image_bytes(picture(size=(48, 64)), orientation=6))
    write(tmp_path / "labels" / "a.txt", LABELS)
    before = read(tmp_path)
    assert boxes(before[0]) == YOLO_BOXES
    inspect_dataset(spec_of(tmp_path), Store(tmp_path / "out" / "set-inspect"))
    assert list(tmp_path.glob("out/*/*.jpg")) and read(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [("0 10 10 5 5", "fractions"), ("2 .5 .5 .1 .1", "class 2"), ("0 0,5 0,5 0,1 0,1", "decimal comma")],
)
def test_bad_yolo_lines_are_named(tmp_path, line, message):
    write(tmp_path / "data.yaml", "train: images\nnames: [a, b]")
    write(tmp_path / "images" / "a.jpg", image_bytes(picture()))
    write(tmp_path / "labels" / "a.txt", f"\n{line}")
    with pytest.raises(UserError, match=rf"a\.txt, line 2.*{message}"):
        read(tmp_path)


def test_yolo_labels_with_their_images_elsewhere(tmp_path):
    classes = write(tmp_path / "set" / "labels" / "classes.txt", "hard hat\nno")
    write(tmp_path / "set" / "labels" / "a.txt", LABELS)
    write(tmp_path / "photos" / "a.png", image_bytes(picture(), "PNG"))
    for dataset in (tmp_path / "set", classes):
        assert boxes(read(dataset, images=[str(tmp_path / "photos")])[0]) == YOLO_BOXES


def test_yolo_poses_in_a_dataset_away_from_its_yaml(tmp_path):
    config = write(
        tmp_path / "cfg" / "my.yaml", "path: ../set\ntrain: images\nkpt_shape: [2, 2]\nnames: [hard hat]"
    )
    write(tmp_path / "set" / "labels" / "a.txt", "0 0.5 0.5 0.25 0.5 0.1 0.1 0.9 0.9")
    write(tmp_path / "set" / "images" / "a.jpg", image_bytes(picture()))
    assert boxes(read(config, images=[str(tmp_path / "set")])[0]) == YOLO_BOXES[:1]


def test_voc_from_cvat_with_a_turned_box_and_names_for_every_split(tmp_path):
    turn = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>"
    write(tmp_path / "a.xml", XML.replace("</object>", turn))
    write(tmp_path / "a.jpg", image_bytes(picture()))
    records, _ = read(tmp_path, "names.pottedplant=fern", "names.absent=ghost")
    assert boxes(records) == [("fern", (0, 14.25, 44.25, 19.5))]
