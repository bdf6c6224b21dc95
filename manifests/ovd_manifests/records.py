"""An image and its objects, as readers produce them and as shards store them."""

from typing import Any

import msgspec

Box = tuple[float, float, float, float]  # x, y, width, height, in pixels of the oriented image


class ObjectRecord(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    names: list[str]  # the first is the one captioned
    classes: list[int]  # each name's row in classes.parquet
    bbox: Box
    area: float | None = None  # the source's own figure, which evaluation uses for its size ranges
    crowd: bool = False
    difficult: bool = False
    segmentation: list[list[float]] | dict[str, Any] | None = None  # COCO polygons or run-length encoding
    captions: list[str] = []
    negative_classes: list[int] = []  # FG-OVD: rows of texts that are false of this object
    descriptions: list[str] = []  # true of the object: "red bus"
    negatives: list[str] = []  # surely false of it: "blue bus"


class ImageRecord(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    file_name: str
    width: int  # after orientation
    height: int
    objects: list[ObjectRecord]
    orientation: int = 1  # the EXIF orientation to apply to the stored bytes; 1 leaves them as they are
    coco_id: str | None = None
    negative_classes: list[int] = []  # LVIS: classes known to be absent
    not_exhaustive_classes: list[int] = []  # LVIS: classes of which some instances have no box
    captions: list[str] = []  # of the whole image
    concepts: list[int] = []  # rows in classes.parquet that those captions mention


def all_captions(record: ImageRecord) -> list[str]:
    """The texts of a sample's first embedding rows: each object's captions, then the image's."""
    return [caption for item in record.objects for caption in item.captions] + record.captions


def described_phrases(record: ImageRecord) -> list[str]:
    """The texts of the rows after those: each description and negative once, as objects share many."""
    phrases = (phrase for item in record.objects for phrase in item.descriptions + item.negatives)
    return list(dict.fromkeys(phrases))
