"""The names that `detect` uses in its output folder."""

import re
from enum import StrEnum

DETECTIONS = "detections.json"
SKIPPED = "skipped.json"
IMAGES = "images"
LABELS = "labels"
COCO_FILE = "annotations.json"
YOLO_CONFIG = "data.yaml"
YOLO_CLASSES = "classes.txt"
TASKS = "tasks.json"
LABELLING_CONFIG = "config.xml"

DRAWN = re.compile(r".*\.boxes\.(jpg|mp4)", re.DOTALL)
FRAME = re.compile(r"(?P<video>.+)-frame\d{6,}")


class Format(StrEnum):
    JSON = "json"
    COCO = "coco"
    YOLO = "yolo"
    LABEL_STUDIO = "label-studio"


# The files that describe a whole output. They are removed first and written last.
INDEXES = {
    Format.JSON: (DETECTIONS, SKIPPED),
    Format.COCO: (COCO_FILE,),
    Format.YOLO: (YOLO_CONFIG, YOLO_CLASSES),
    Format.LABEL_STUDIO: (TASKS, LABELLING_CONFIG),
}


def picture_name(stem: str) -> str:
    return f"{stem}.boxes.jpg"


def video_name(stem: str) -> str:
    return f"{stem}.boxes.mp4"


def frame_stem(stem: str, frame: int | None) -> str:
    return stem if frame is None else f"{stem}-frame{frame:06d}"
