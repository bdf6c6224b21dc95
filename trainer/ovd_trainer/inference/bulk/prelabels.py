"""Detections as a dataset for a labelling tool: COCO, YOLO or Label Studio."""

import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

import msgspec
import yaml
from PIL import ExifTags, Image

from ovd_manifests.drawing import choose_colours
from ovd_trainer.inference.bulk import names
from ovd_trainer.inference.bulk.names import IMAGES, LABELS, Format
from ovd_trainer.inference.bulk.output import Output
from ovd_trainer.inference.bulk.shots import Shot
from ovd_trainer.inference.pictures import jpeg_bytes
from ovd_trainer.inference.result import Detection

QUALITY = 95  # of a frame, or of a photograph that had to be turned
ENDINGS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png"}
LOCAL_FILES = "/data/local-files/?d="  # Label Studio serves what is below its document root from here


class Labelled(NamedTuple):
    file_name: str  # within images/
    size: tuple[int, int]
    detections: list[Detection]


Labels = dict[str, str]  # the label to write for each query, in the order of their numbers
Add = Callable[[Labelled], None]


class JsonList:
    """The members of a JSON list, written one at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.count = 0

    def add(self, value: object) -> None:
        self.file.write((b",\n" if self.count else b"\n") + msgspec.json.encode(value))
        self.count += 1


def copy_image(out: Output, shot: Shot) -> str:
    """Put an image in the dataset, and return its name there.

    Tools disagree about EXIF and know few formats. So a plain JPEG or PNG is copied, and any other image is
    stored as the model saw it.
    """
    ending, data = _portable(shot)
    out.write(f"{IMAGES}/{shot.stem}.{ending}", data)
    return f"{shot.stem}.{ending}"


def open_dataset(out: Output, labels: Labels) -> AbstractContextManager[Add]:
    """Gives a function that adds an image's boxes. The dataset is complete when the block ends."""
    return {Format.COCO: _coco, Format.YOLO: _yolo, Format.LABEL_STUDIO: _label_studio}[out.form](out, labels)


def _portable(shot: Shot) -> tuple[str, bytes]:
    if shot.frame:
        return "jpg", jpeg_bytes(shot.picture(), QUALITY)
    with Image.open(io.BytesIO(shot.data)) as image:
        ending = ENDINGS.get(str(image.format))
        if ending and image.mode in ("RGB", "L") and not (image.has_transparency_data or _is_turned(image)):
            return ending, shot.data
    if ending == "jpg":
        return "jpg", jpeg_bytes(shot.picture(), QUALITY)
    buffer = io.BytesIO()
    shot.picture().save(buffer, "PNG", compress_level=3, icc_profile=None)
    return "png", buffer.getvalue()


def _is_turned(image: Image.Image) -> bool:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    except Exception:  # a damaged block, which other tools might read in any way
        return True


@contextmanager
def _coco(out: Output, labels: Labels) -> Iterator[Add]:
    numbers = {query: number for number, query in enumerate(labels, 1)}
    categories = [
        {"id": numbers[query], "name": label, "supercategory": ""} for query, label in labels.items()
    ]
    with out.create(names.COCO_FILE) as file, TemporaryFile() as waiting:
        images = JsonList(file)
        annotations = JsonList(waiting)

        def add(image: Labelled) -> None:
            width, height = image.size
            images.add(
                {"id": images.count + 1, "file_name": image.file_name, "width": width, "height": height}
            )
            for query, score, box in image.detections:
                ids = {"id": annotations.count + 1, "image_id": images.count, "category_id": numbers[query]}
                shape = {"bbox": box, "area": round(box[2] * box[3], 2), "segmentation": [], "iscrowd": 0}
                annotations.add(ids | shape | {"score": score})

        file.write(b'{"info": {"description": "Model-labelled by ovdkit"}, "licenses": [],\n"images": [')
        yield add
        file.write(b'],\n"categories": ' + msgspec.json.encode(categories) + b',\n"annotations": [')
        waiting.seek(0)
        shutil.copyfileobj(waiting, file)
        file.write(b"]}\n")


@contextmanager
def _yolo(out: Output, labels: Labels) -> Iterator[Add]:
    numbers = {query: number for number, query in enumerate(labels)}

    def add(image: Labelled) -> None:
        lines = []
        for detection in image.detections:
            x, y, width, height = _fractions(detection, image.size)
            values = (x + width / 2, y + height / 2, width, height)
            lines.append(f"{numbers[detection.query]} {' '.join(f'{value:.6f}' for value in values)}\n")
        out.write(f"{LABELS}/{image.file_name.rpartition('.')[0]}.txt", "".join(lines).encode())

    yield add
    out.write(names.YOLO_CLASSES, "".join(f"{label}\n" for label in labels.values()).encode())
    config = {"train": IMAGES, "val": IMAGES, "nc": len(labels), "names": list(labels.values())}
    note = "# Ultralytics insists on `val`. Point it at other images before you trust a score.\n"
    out.write(
        names.YOLO_CONFIG, (note + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)).encode()
    )


@contextmanager
def _label_studio(out: Output, labels: Labels) -> Iterator[Add]:
    with out.create(names.TASKS) as file:
        tasks = JsonList(file)

        def add(image: Labelled) -> None:
            regions = [
                _region(f"box{number}", labels[detection.query], detection, image.size)
                for number, detection in enumerate(image.detections, 1)
            ]
            scores = [detection.score for detection in image.detections]
            mean_score = round(sum(scores) / max(1, len(scores)), 4)
            prediction = {"model_version": "ovdkit", "score": mean_score, "result": regions}
            address = LOCAL_FILES + quote(f"{IMAGES}/{image.file_name}")
            tasks.add({"data": {"image": address}, "predictions": [prediction]})

        file.write(b"[")
        yield add
        file.write(b"]\n")
        out.write(names.LABELLING_CONFIG, _labelling_config(list(labels.values())))


def _region(name: str, label: str, detection: Detection, size: tuple[int, int]) -> dict[str, Any]:
    percentages = [round(100 * share, 4) for share in _fractions(detection, size)]
    box = dict(zip(("x", "y", "width", "height"), percentages, strict=True))
    return {
        "id": name,
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": size[0],
        "original_height": size[1],
        "image_rotation": 0,
        "value": box | {"rotation": 0, "rectanglelabels": [label]},
        "score": detection.score,
    }


def _labelling_config(labels: list[str]) -> bytes:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    control = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")
    for label, colour in choose_colours(labels, labels).items():
        ElementTree.SubElement(control, "Label", value=label, background=colour)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode").encode() + b"\n"


def _fractions(detection: Detection, size: tuple[int, int]) -> tuple[float, float, float, float]:
    """The box as shares of the image, which rounding must not carry past its edge."""
    x, y, width, height = detection.bbox
    return x / size[0], y / size[1], min(width, size[0] - x) / size[0], min(height, size[1] - y) / size[1]
