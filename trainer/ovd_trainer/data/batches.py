"""Visits to images, and the padded tensors that a detector takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_trainer.data.labels import Labels
from ovd_trainer.data.masks import MASK_SIDE, mask_in_box
from ovd_trainer.data.views import View, decode
from ovd_trainer.history import image_fingerprints

PAD_MULTIPLE = 32  # the backbones' largest stride


class Visit(NamedTuple):
    """An image with its augmentation and labels decided, but not yet decoded."""

    image: bytes
    record: ImageRecord
    view: View
    objects: list[int]  # those of the record that are trained on: not crowds, and in view
    boxes: np.ndarray
    labels: Labels
    denied: Labels | None = None  # texts that are false of some of those objects


@dataclass
class Tensors:
    """A dataclass whose tensors move between devices together."""

    def to(self, device: torch.device) -> Self:
        return self._change(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self._change(Tensor.pin_memory)

    def _change(self, change: Callable[[Tensor], Tensor]) -> Self:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        tensors = {name: change(value) for name, value in values.items() if isinstance(value, Tensor)}
        groups = {name: value._change(change) for name, value in values.items() if isinstance(value, Tensors)}
        return replace(self, **tensors, **groups)


@dataclass
class Images(Tensors):
    pixels: Tensor  # uint8 [images, height, width, 3], padded on the right and below
    sizes: Tensor  # int64 [images, 2]: each image's own width and height


@dataclass
class Batch(Tensors):
    images: Images
    boxes: Tensor  # float32 [images, most objects, 4]: corners in pixels, padded with zeros
    counts: list[int]  # objects in each image
    labels: list[Labels]  # for each image, a row for each object
    classes: list[list[list[int]]]  # for each image and object, the classes of all its names
    fingerprints: list[int]  # of the images, for the run's history
    cropped_away: int  # objects that the augmentation put out of view
    masks: Tensor | None = None  # uint8 [images, most objects, side, side]: each within its box, 0 to 255
    has_mask: Tensor | None = None  # bool [images, most objects]
    objects: list[list[ObjectRecord]] = field(default_factory=list)  # for each image
    denied: list[Labels] = field(default_factory=list)  # for each image, if the recipe trains on negatives

    @property
    def without_masks(self) -> int:
        return 0 if self.has_mask is None else sum(self.counts) - int(self.has_mask.sum())


def pad_images(pictures: Sequence[np.ndarray]) -> Images:
    sizes = np.array([(picture.shape[1], picture.shape[0]) for picture in pictures])
    width, height = -(-sizes.max(axis=0) // PAD_MULTIPLE) * PAD_MULTIPLE
    pixels = np.zeros((len(pictures), height, width, 3), np.uint8)
    for padded, picture in zip(pixels, pictures, strict=True):
        padded[: picture.shape[0], : picture.shape[1]] = picture
    return Images(torch.from_numpy(pixels), torch.from_numpy(sizes))


def collate(visits: Sequence[Visit], with_masks: bool = False) -> Batch:
    counts = [len(visit.objects) for visit in visits]
    boxes = np.zeros((len(visits), max(1, *counts), 4), np.float32)
    for padded, visit in zip(boxes, visits, strict=True):
        padded[: len(visit.boxes)] = visit.boxes
    masks, has_mask = _pad_masks(visits, boxes.shape[1]) if with_masks else (None, None)
    objects = [[visit.record.objects[number] for number in visit.objects] for visit in visits]
    return Batch(
        images=pad_images([visit.view.render(decode(visit.image, visit.record)) for visit in visits]),
        boxes=torch.from_numpy(boxes),
        counts=counts,
        labels=[visit.labels for visit in visits],
        classes=[[item.classes for item in items] for items in objects],
        fingerprints=[each for visit in visits for each in image_fingerprints(visit.image, visit.record)],
        cropped_away=sum(not item.crowd for visit in visits for item in visit.record.objects) - sum(counts),
        masks=masks,
        has_mask=has_mask,
        objects=objects,
        denied=[visit.denied for visit in visits if visit.denied is not None],
    )


def _pad_masks(visits: Sequence[Visit], most: int) -> tuple[Tensor, Tensor]:
    masks = np.zeros((len(visits), most, MASK_SIDE, MASK_SIDE), np.uint8)
    present = np.zeros((len(visits), most), bool)
    for image, visit in enumerate(visits):
        for row, number in enumerate(visit.objects):
            if (mask := mask_in_box(visit.record.objects[number], visit.record, visit.view)) is not None:
                masks[image, row] = mask
                present[image, row] = True
    return torch.from_numpy(masks), torch.from_numpy(present)
