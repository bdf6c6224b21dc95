"""Writes one dataset as each labelling tool would. A dataset is a list of `Photo` for each split."""

import json
import shutil
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

from PIL import Image

from tests.pipeline.helpers import image_bytes, write

LABELS = ["mug", "no", "salt & pepper", "café"]


class Photo(NamedTuple):
    stem: str  # may have a folder
    size: tuple[int, int]  # no two are alike, so it tells which file was read
    objects: list[tuple[str, tuple[int, int, int, int]]]


def save(photo, path):
    write(path, image_bytes(Image.new("L", photo.size)))


def coco_file(photos, name=str):
    objects = [(number, *item) for number, photo in enumerate(photos) for item in photo.objects]
    return {
        "images": [
            {
                "id": number,
                "file_name": name(f"{photo.stem}.jpg"),
                "width": photo.size[0],
                "height": photo.size[1],
            }
            for number, photo in enumerate(photos)
        ],
        "categories": [{"id": 3 * row, "name": label} for row, label in enumerate(LABELS)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": 3 * LABELS.index(label), "bbox": box}
            for number, (image, label, box) in enumerate(objects)
        ],
    }


def voc_file(photo):
    objects = "".join(
        f"<object><name>{escape(label)}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
        f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
        for label, (x, y, width, height) in photo.objects
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*photo.size)
    return (
        f"<annotation><filename>{PurePosixPath(photo.stem).name}.jpg</filename>{size}{objects}</annotation>"
    )


def labelme_file(photo):
    shapes = [
        {"label": label, "points": [[x + width, y], [x, y + height]], "shape_type": "rectangle"}
        for label, (x, y, width, height) in photo.objects
    ]
    name = f"{PurePosixPath(photo.stem).name}.jpg"
    return {"shapes": shapes, "imagePath": name, "imageWidth": photo.size[0], "imageHeight": photo.size[1]}


def yolo_file(photo, as_polygons=False, after=""):
    lines = []
    for label, (x, y, width, height) in photo.objects:
        numbers = [x + width / 2, y + height / 2, width, height]
        if as_polygons:
            numbers = [x, y, x + width, y, x + width, y + height, x, y + height]
        fractions = [f"{value / photo.size[at % 2]:.6f}" for at, value in enumerate(numbers)]
        lines.append(" ".join([str(LABELS.index(label)), *fractions]) + after)
    return "\n".join(lines)


def cvat_images(photos, split):
    for photo in photos:
        yield '<image name="{}.jpg" subset="{}" width="{}" height="{}">'.format(
            photo.stem, split, *photo.size
        )
        for label, (x, y, width, height) in photo.objects:
            yield f'<box label={quoteattr(label)} xtl="{x}" ytl="{y}" xbr="{x + width}" ybr="{y + height}"/>'
        yield "</image>"


def label_studio_file(photos, split, kind):
    def result(photo, label, box):
        percents = [100 * value / photo.size[at % 2] for at, value in enumerate(box)]
        value = dict(zip(("x", "y", "width", "height"), percents, strict=True))
        return {"type": "rectanglelabels", "value": value | {"rectanglelabels": [label]}}

    return [
        {
            "data": {"image": "/data/local-files/?d=" + quote(f"shoot/{split}/{photo.stem}.jpg")},
            kind: [{"result": [result(photo, *item) for item in photo.objects]}],
        }
        for photo in photos
    ]


def per_split(root, splits, annotations, images, content):
    """`annotations` and `images` are paths, in which {split} and {stem} are filled in."""
    for split, photos in splits.items():
        write(root / annotations.format(split=split), content(photos, split))
        for photo in photos:
            save(photo, root / images.format(split=split, stem=photo.stem))


def per_image(root, splits, annotations, images, content, lists=None, line="", extra=None):
    for split, photos in splits.items():
        for photo in photos:
            write(root / annotations.format(split=split, stem=photo.stem), content(photo))
            save(photo, root / images.format(split=split, stem=photo.stem))
        if lists:
            lines = [line.format(split=split, stem=photo.stem) for photo in photos]
            write(root / lists.format(split=split), "\r\n".join(lines))
        for name, text in (extra or {}).items():
            write(root / name.format(split=split), text)


def cvat_project(root, splits):
    images = "".join(part for split, photos in splits.items() for part in cvat_images(photos, split))
    per_split(
        root,
        splits,
        "annotations.xml",
        "images/{split}/{stem}.jpg",
        lambda *_: f"<annotations>{images}</annotations>",
    )


def zipped(root, splits, writer):
    writer(root.parent / "unzipped" / "export", splits)
    return shutil.make_archive(root, "zip", root.parent / "unzipped")


def data_yaml(train, val):
    return {"data.yaml": f"train: {train}\nval: {val}\nnames: {json.dumps(LABELS)}"}


def one_file(annotations, images, content):
    return partial(per_split, annotations=annotations, images=images, content=content)


def many_files(annotations, images, content, **options):
    return partial(per_image, annotations=annotations, images=images, content=content, **options)


CLASS_LIST = "\n".join(LABELS)
VOC_FLAT = ("Annotations/{split}-{stem}.xml", "JPEGImages/{split}-{stem}.jpg", voc_file)
ULTRALYTICS = ("labels/{split}/{stem}.txt", "images/{split}/{stem}.jpg")
ROBOFLOW = ("{split}/labels/{stem}.txt", "{split}/images/{stem}.jpg")
WRITERS = {
    "coco roboflow": one_file(
        "{split}/_annotations.coco.json", "{split}/{stem}.jpg", lambda p, _: coco_file(p)
    ),
    "coco official": one_file(
        "annotations/instances_{split}2017.json", "{split}2017/{stem}.jpg", lambda p, _: coco_file(p)
    ),
    "coco fiftyone": one_file("{split}/labels.json", "{split}/data/{stem}.jpg", lambda p, _: coco_file(p)),
    "coco from windows": one_file(
        "{split}.json",
        "photos/{split}/{stem}.jpg",
        lambda photos, split: coco_file(photos, lambda name: f"C:/me/{split}/{name}".replace("/", "\\")),
    ),
    "voc devkit": many_files(*VOC_FLAT, lists="ImageSets/Main/{split}.txt", line="{split}-{stem}"),
    "voc lists at the top": many_files(
        *VOC_FLAT, lists="{split}.txt", line="./JPEGImages/{split}-{stem}.jpg"
    ),
    "voc vott": many_files(*VOC_FLAT, lists="ImageSets/Main/mug_{split}.txt", line="{split}-{stem}.jpg -1"),
    "voc roboflow": many_files("{split}/{stem}.xml", "{split}/{stem}.jpg", voc_file),
    "voc fiftyone": many_files("{split}/labels/{stem}.xml", "{split}/data/{stem}.jpg", voc_file),
    "voc by split below": many_files("annotations/{split}/{stem}.xml", "images/{split}/{stem}.jpg", voc_file),
    "labelme": many_files("{split}/{stem}.json", "{split}/{stem}.jpg", labelme_file),
    "labelme apart": many_files("labels/{split}/{stem}.json", "images/{split}/{stem}.jpg", labelme_file),
    "yolo ultralytics": many_files(*ULTRALYTICS, yolo_file, extra=data_yaml("images/train", "images/val")),
    "yolo roboflow": many_files(*ROBOFLOW, yolo_file, extra=data_yaml("../train/images", "../val/images")),
    "yolo polygons with scores": many_files(
        *ROBOFLOW,
        partial(yolo_file, as_polygons=True, after=" 0.9"),
        extra=data_yaml("/content/set/train/images", "/content/set/val/images"),
    ),
    "yolo tracked": many_files(
        *ULTRALYTICS, partial(yolo_file, after=" 0.8 1"), extra={"classes.txt": CLASS_LIST}
    ),
    "yolo lists": many_files(
        *ULTRALYTICS,
        yolo_file,
        lists="{split}.txt",
        line="./images/{split}/{stem}.jpg",
        extra=data_yaml("train.txt", "val.txt"),
    ),
    "darknet roboflow": many_files(
        "{split}/{stem}.txt", "{split}/{stem}.jpg", yolo_file, extra={"{split}/_darknet.labels": CLASS_LIST}
    ),
    "darknet cvat": many_files(
        "obj_{split}_data/{stem}.txt",
        "obj_{split}_data/{stem}.jpg",
        yolo_file,
        lists="{split}.txt",
        line="data/obj_{split}_data/{stem}.jpg",
        extra={"obj.names": CLASS_LIST, "obj.data": "train = data/train.txt\nvalid = data/val.txt"},
    ),
    "cvat": cvat_project,
    "label studio": one_file(
        "{split}.json", "{split}/{stem}.jpg", partial(label_studio_file, kind="annotations")
    ),
    "label studio pre-labels": one_file(
        "{split}/tasks.json", "{split}/{stem}.jpg", partial(label_studio_file, kind="predictions")
    ),
}
WRITERS["zip"] = partial(zipped, writer=WRITERS["yolo roboflow"])
