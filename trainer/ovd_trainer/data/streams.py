"""Endless, seeded streams of batches that can start again from any point.

Epochs, each with its own order of shards, are laid end to end and cut into equal runs of images, which are
dealt to the streams in turn. So every image is read once an epoch and no stream runs dry, however few or
uneven the shards. A stream shuffles a chunk of visits at a time, and batches images of similar shape.
"""

import math
import random
from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import islice
from typing import NamedTuple

import numpy as np

from ovd_manifests.records import ImageRecord
from ovd_manifests.shards import Sample
from ovd_trainer.data.batches import PAD_MULTIPLE, Visit
from ovd_trainer.data.labels import LabelSource
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.views import View, close_up, plain_view, random_view
from ovd_trainer.recipe import Recipe
from ovd_trainer.seeds import seeded

MAX_CHUNK = 1024  # visits
WHOLE_VIEWS = (False, True)  # an image's first kept views show all of it: as it is, and flipped
RARITY_POWER = 0.7  # how much close-ups favour the objects of rare classes


class Cursor(NamedTuple):
    image: int = 0  # where the stream's current chunk begins: after this many of its images
    repeat: int = 0  # and this many visits to the next
    batches: int = 0  # how many of the chunk's batches have been used


class Layout(NamedTuple):
    """With the recipe and the shards, this decides every batch."""

    streams: int
    micro_batch: int
    first_epoch: int = 0


class Streams:
    def __init__(self, shards: ShardSet, recipe: Recipe, labeller: LabelSource, layout: Layout) -> None:
        self.shards = shards
        self.recipe = recipe
        self.labeller = labeller
        self.layout = layout
        self.run_length = math.ceil(shards.images / layout.streams)
        fitting = recipe.data.shuffle_megabytes * 2**20 * shards.images // shards.bytes
        chunk_batches = math.ceil(min(self.run_length, fitting, MAX_CHUNK) / layout.micro_batch)
        self.chunk_length = max(1, chunk_batches) * layout.micro_batch
        shares = np.array([max(each.image_count, 1) for each in shards.classes]) / shards.images
        self.repeat_factors = np.sqrt(recipe.data.repeat_threshold / shares).clip(min=1).tolist()

    def batches(self, stream: int, cursor: Cursor, reader: Executor) -> Iterator[tuple[list[Visit], Cursor]]:
        """Each batch, with the cursor that resumes after it. The next chunk is read meanwhile."""
        visits = self._visits(stream, cursor)
        size = self.layout.micro_batch
        skip = cursor.batches
        coming = reader.submit(list, islice(visits, self.chunk_length))
        while True:
            chunk: list[tuple[Cursor, Visit]] = coming.result()
            coming = reader.submit(list, islice(visits, self.chunk_length))
            start = chunk[0][0]
            ordered = [visit for _, visit in chunk]
            rng = seeded(self.recipe.seed, "chunk", self._place(stream, start.image), start.repeat)
            rng.shuffle(ordered)
            ordered.sort(key=_shape_order)
            batches = [ordered[first : first + size] for first in range(0, len(ordered), size)]
            rng.shuffle(batches)
            for number in range(skip, len(batches)):
                yield batches[number], start._replace(batches=number + 1)
            skip = 0

    def _place(self, stream: int, image: int) -> int:
        """Where a stream's image lies in the sequence of epochs."""
        run, offset = divmod(image, self.run_length)
        first = self.layout.first_epoch * self.shards.images
        return first + (run * self.layout.streams + stream) * self.run_length + offset

    def _samples(self, stream: int, image: int) -> Iterator[Sample]:
        total = self.shards.images
        while True:
            epoch, index = divmod(self._place(stream, image), total)
            rng = seeded(self.recipe.seed, "epoch", epoch)
            order = rng.sample(self.shards.names, len(self.shards.names))
            start = (index + rng.randrange(total)) % total  # so that even one shard is cut anew each epoch
            count = min(self.run_length - image % self.run_length, total - index, total - start)
            yield from self.shards.read(start, start + count, order)
            image += count

    def _visits(self, stream: int, cursor: Cursor) -> Iterator[tuple[Cursor, Visit]]:
        for image, sample in enumerate(self._samples(stream, cursor.image), cursor.image):
            place = self._place(stream, image)
            for repeat in range(cursor.repeat if image == cursor.image else 0, self._repeats(sample, place)):
                yield Cursor(image, repeat), self._visit(sample, place, repeat)

    def _repeats(self, sample: Sample, place: int) -> int:
        classes = (row for item in sample.record.objects if not item.crowd for row in item.classes)
        factor = max((self.repeat_factors[row] for row in classes), default=1.0)
        return int(factor + seeded(self.recipe.seed, "repeats", place).random())

    def _visit(self, sample: Sample, place: int, repeat: int) -> Visit:
        record = sample.record
        rng = seeded(self.recipe.seed, "visit", place, repeat)
        view = self._view(record, rng)
        boxes = np.array([item.bbox for item in record.objects]).reshape(-1, 4)
        in_view = np.flatnonzero(view.shows(boxes)).tolist()
        objects = [number for number in in_view if not record.objects[number].crowd]
        labels = self.labeller.draw(sample, objects, rng)
        denied = self.labeller.denied(sample, objects)
        return Visit(sample.image, record, view, objects, view.move_boxes(boxes[objects]), labels, denied)

    def _view(self, record: ImageRecord, rng: random.Random) -> View:
        augment = self.recipe.augment
        if augment.kept_views:
            number = rng.randrange(views_of_each(self.shards.images, augment.kept_views))
            if number < len(WHOLE_VIEWS):
                whole = plain_view(record.width, record.height, max(augment.short_sides), augment.max_side)
                return whole._replace(flip=WHOLE_VIEWS[number] and augment.flip > 0)
            rng = seeded("kept view", record.id, number)
        objects = [item for item in record.objects if not item.crowd]
        if not (augment.zoom and objects and rng.random() < augment.zoom):
            return random_view(record.width, record.height, augment, rng)
        weights = [self.shards.classes[item.classes[0]].object_count ** -RARITY_POWER for item in objects]
        return close_up(record.width, record.height, rng.choices(objects, weights)[0].bbox, augment, rng)


def views_of_each(images: int, kept_views: int) -> int:
    return max(1, round(kept_views / images))


def _shape_order(visit: Visit) -> tuple[bool, int, int]:
    """Neighbours in this order need little padding."""
    width, height = visit.view.size
    return width > height, math.ceil(min(width, height) / (2 * PAD_MULTIPLE)), max(width, height)
