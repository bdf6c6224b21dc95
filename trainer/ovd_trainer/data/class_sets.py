"""Which classes of the training shards exclude each other, going by their boxes."""

from collections import Counter

import torch
from torchvision.ops import box_convert, box_iou

from ovd_manifests.records import ImageRecord
from ovd_trainer.calibration import ClassSet
from ovd_trainer.data.shard_set import ShardSet

IMAGES_READ = 2000
SHARDS_READ = 20
SAME_OBJECT = 0.7  # IoU
OFTEN = 0.05  # of the rarer class's objects; less is put down to chance or to slips in labelling


def read_class_set(shards: ShardSet) -> ClassSet:
    """From every image of small shards, and from a sample spread over large ones."""
    objects: Counter[int] = Counter()
    shared: Counter[tuple[int, int]] = Counter()
    names = (
        shards.names
        if shards.images <= IMAGES_READ
        else shards.names[:: 1 + len(shards.names) // SHARDS_READ]
    )
    each_shard = IMAGES_READ if shards.images <= IMAGES_READ else IMAGES_READ // len(names)
    for name in names:
        for sample in shards.read(0, each_shard, [name]):
            objects.update(
                row for item in sample.record.objects if not item.crowd for row in set(item.classes)
            )
            shared.update(_shared_objects(sample.record))
    trained = [row for row, each in enumerate(shards.classes) if each.object_count]
    places = {row: place for place, row in enumerate(trained)}
    return ClassSet(
        names=[shards.classes[row].name for row in trained],
        labels=[shards.classes[row].source_name for row in trained],
        sharing=[
            (places[one], places[other])
            for (one, other), times in sorted(shared.items())
            if times >= OFTEN * min(objects[one], objects[other]) and one in places and other in places
        ],
    )


def _shared_objects(record: ImageRecord) -> list[tuple[int, int]]:
    """A pair of classes for each time that two names are on one object, or on boxes that nearly coincide."""
    pairs = [(item.bbox, row) for item in record.objects if not item.crowd for row in set(item.classes)]
    boxes = box_convert(
        torch.tensor([box for box, _ in pairs], dtype=torch.float32).reshape(-1, 4), "xywh", "xyxy"
    )
    together = (box_iou(boxes, boxes) > SAME_OBJECT).nonzero().tolist()
    classes = ((pairs[one][1], pairs[other][1]) for one, other in together)
    return [(one, other) for one, other in classes if one < other]
