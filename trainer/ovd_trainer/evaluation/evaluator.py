"""Detecting every class in every image of a shard set, across ranks."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from tqdm import tqdm

from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord
from ovd_manifests.shards import Sample
from ovd_trainer.data.batches import Images, pad_images
from ovd_trainer.data.loader import in_workers, worker_count
from ovd_trainer.data.masks import fully_masked, holds_masks
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.views import View, decode, plain_view
from ovd_trainer.distributed import Ranks
from ovd_trainer.evaluation.fg_ovd import ask_in_groups
from ovd_trainer.evaluation.metrics import Outcome
from ovd_trainer.history import History, image_fingerprints
from ovd_trainer.inference.finding import Found, find
from ovd_trainer.models.base import DetectionModel
from ovd_trainer.models.text import TextSide
from ovd_trainer.recipe import Recipe

LVIS_DETECTIONS = 300  # in each image, by the benchmark's rules
MAX_WAITING = 256  # images held back until others of their size make up a batch


class Scan(NamedTuple):
    outcomes: list[Outcome]
    seen_images: int  # that were trained on
    seen_novel_classes: list[str]


class _Batch(NamedTuple):
    images: Images
    records: list[ImageRecord]
    fingerprints: list[list[int]]


class Evaluator:
    def __init__(self, shards: ShardSet, text: TextSide, recipe: Recipe, ranks: Ranks) -> None:
        if not shards.classes:
            raise UserError(f"{shards.url} has no classes to evaluate")
        if shards.manifest.benchmark == "lvis":
            recipe = replace(recipe, test=replace(recipe.test, detections=LVIS_DETECTIONS))
        self.shards = shards
        self.recipe = recipe
        self.ranks = ranks
        self.texts = ranks.on_first(lambda: text.class_queries(shards)).to(ranks.device)
        self.masks = recipe.has_masks and holds_masks(shards)

    def scan(self, model: DetectionModel, history: History) -> Scan:
        """Every rank takes its share of the images, and the first one gets all that was found."""
        found = self.ranks.collect(lambda: list(self._detect(model, history)))
        outcomes = sorted((outcome for outcome, _ in found), key=lambda outcome: outcome.record.id)
        return Scan(outcomes, sum(seen for _, seen in found), history.seen_novel_classes(self.shards.classes))

    def _detect(self, model: DetectionModel, history: History) -> Iterator[tuple[Outcome, bool]]:
        for images, records, fingerprints in self.batches():
            outcomes = self._outcomes(model, images, records)
            yield from zip(outcomes, map(history.saw_image, fingerprints), strict=True)

    def _outcomes(self, model: DetectionModel, images: Images, records: list[ImageRecord]) -> list[Outcome]:
        sizes = [(record.width, record.height) for record in records]
        if self.shards.manifest.benchmark != "fg_ovd":
            masks = self.masks and any(map(fully_masked, records))
            return list(map(Outcome, records, find(model, images, sizes, self.texts, self.recipe, masks)))

        def ask(image: int, rows: list[int]) -> Found:
            alone = Images(images.pixels[image, None], images.sizes[image, None])
            return find(model, alone, [sizes[image]], self.texts[rows], self.recipe)[0]

        return [
            Outcome(each, *ask_in_groups(each, partial(ask, image))) for image, each in enumerate(records)
        ]

    def batches(self) -> Iterator[_Batch]:
        """This rank's share of the images."""
        start, stop = _share(0, self.shards.images, self.ranks.rank, self.ranks.size)
        read = partial(_read, self.shards, self.recipe, start, stop)
        batches = in_workers(read, worker_count(self.recipe.run, self.ranks.device), self.ranks.device)
        shown = self.ranks.is_first and sys.stderr.isatty()
        with (
            tqdm(desc="evaluate", total=stop - start, unit="image", leave=False, disable=not shown) as bar,
            torch.compiler.set_stance("force_eager"),  # not worth compiling a second time
        ):
            for batch in batches:
                yield batch
                bar.update(len(batch.records))


def _share(start: int, stop: int, part: int, parts: int) -> tuple[int, int]:
    return start + (stop - start) * part // parts, start + (stop - start) * (part + 1) // parts


def _read(
    shards: ShardSet, recipe: Recipe, start: int, stop: int, worker: int, workers: int
) -> Iterator[_Batch]:
    """Only images of one size share a batch, since padding would make detections depend on their company."""
    waiting: dict[tuple[int, int], list[tuple[Sample, View]]] = defaultdict(list)
    for sample in shards.read(*_share(start, stop, worker, workers)):
        view = plain_view(
            sample.record.width, sample.record.height, recipe.test.short_side, recipe.test.max_side
        )
        waiting[view.size].append((sample._replace(embeddings=np.zeros(0)), view))
        if len(waiting[view.size]) == recipe.run.micro_batch:
            yield _collate(waiting.pop(view.size), recipe)
        elif sum(map(len, waiting.values())) > MAX_WAITING:
            yield _collate(waiting.pop(next(iter(waiting))), recipe)
    yield from (_collate(members, recipe) for members in waiting.values())


def _collate(members: list[tuple[Sample, View]], recipe: Recipe) -> _Batch:
    images = pad_images([view.render(decode(sample.image, sample.record)) for sample, view in members])
    fingerprints = [image_fingerprints(sample.image, sample.record) for sample, _ in members]
    records = [sample.record for sample, _ in members]
    for item in (item for record in records for item in record.objects):
        # The first rank gets every record, so they carry only what is scored.
        item.captions = []
        item.segmentation = item.segmentation if recipe.has_masks else None
    return _Batch(images, records, fingerprints)
