"""The texts that each image is scored against: its group's targets, sampled classes and the memory bank.

Every rank computes these from the labels of the whole optimiser step, so hardware has no say in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ovd_manifests.classes import ClassRecord
from ovd_trainer.data.batches import Batch, Tensors
from ovd_trainer.data.labels import Labeller, Labels
from ovd_trainer.recipe import NegativeSettings
from ovd_trainer.seeds import seeded, stable_hash


@dataclass
class Vocabulary(Tensors):
    """A micro-batch's texts, a column for each distinct one."""

    embeddings: Tensor  # float16 [columns, width]
    classes: Tensor  # int64 [columns]: the class that each text names
    active: Tensor  # bool [images, columns]: the columns that count for each image
    targets: Tensor  # int64 [images, most objects]: each object's column
    spared: Tensor  # bool [images, most objects, columns]: not negatives for this object; its target is one
    step_objects: int  # in the whole optimiser step, on all ranks
    step_images: int
    step_counts: Tensor | None = None  # the step's total of what the detector's `count` gives
    open_embeddings: Tensor | None = None  # OCC: `embeddings`, moved towards their classes' neighbours
    open_weight: float = 0.0
    texts: Sequence[str] = ()  # as in `Labels`


class Negatives:
    def __init__(
        self, settings: NegativeSettings, labeller: Labeller, classes: Sequence[ClassRecord], seed: int
    ) -> None:
        self.settings = settings
        self.labeller = labeller
        self.seed = seed
        self.bank = Labels.empty(labeller.width)  # oldest first
        self.weights = np.sqrt([each.image_count if each.object_count else 0 for each in classes])

    def vocabularies(
        self, step: int, targets: Sequence[Labels], batches: dict[int, Batch]
    ) -> list[Vocabulary]:
        """For micro-batches by the place of their first image among the step's, whose labels are given."""
        size = self.settings.shared_images
        objects = sum(len(labels.keys) for labels in targets)
        places = [range(first, first + len(batch.counts)) for first, batch in batches.items()]
        groups = {
            group: self._group_texts(step, group, targets[group * size : (group + 1) * size])
            for group in {image // size for images in places for image in images}
        }

        @cache  # a group's micro-batches share one copy
        def columns_of(*own_groups: int) -> Labels:
            columns = Labels.join([groups[group] for group in own_groups]).distinct()
            # With nothing to name, there is one column that counts for no image.
            return columns if len(columns.keys) else Labels.empty(self.labeller.width, 1)

        vocabularies = []
        for images, batch in zip(places, batches.values(), strict=True):
            columns = columns_of(*sorted({image // size for image in images}))
            counted_keys = [groups[image // size].keys for image in images]
            if batch.denied:  # these count for their own image only
                columns = Labels.join([columns, *batch.denied]).distinct()
                counted_keys = list(map(np.union1d, counted_keys, (each.keys for each in batch.denied)))
            active = np.stack([np.isin(columns.keys, keys) for keys in counted_keys])
            arrays = columns.embeddings, columns.classes, active, *self._place_objects(batch, columns)
            embeddings, classes, counted, own, spared = map(torch.from_numpy, arrays)
            texts = columns.texts.tolist()
            vocabularies.append(
                Vocabulary(embeddings, classes, counted, own, spared, objects, len(targets), texts=texts)
            )
        return vocabularies

    def turn_bank(self, step: int, targets: Sequence[Labels]) -> None:
        """Once for each optimiser step: fill the bank, or replace its oldest entries with unheld targets."""
        capacity = self.settings.bank_size
        texts = Labels.join(targets).distinct()
        unheld = np.flatnonzero(~np.isin(texts.keys, self.bank.keys))
        count = max(self.settings.bank_turnover, capacity - len(self.bank.keys))
        chosen = np.random.default_rng(stable_hash(self.seed, "bank", step)).permutation(unheld)[:count]
        bank = Labels.join([self.bank, texts.take(chosen)])
        self.bank = bank.take(slice(max(0, len(bank.keys) - capacity), None))

    def _group_texts(self, step: int, group: int, targets: Sequence[Labels]) -> Labels:
        texts = Labels.join(targets)
        # Images without boxes still need texts to be background for.
        lonely = not len(texts.keys) and not len(self.bank.keys)
        missing = max(0, self.settings.total_classes - len(np.unique(texts.classes)))
        count = missing or self.settings.sampled_classes or int(lonely)
        if not count:
            return Labels.join([texts, self.bank])
        weights = self.weights.copy()
        weights[texts.classes] = 0
        rng = seeded(self.seed, "negatives", step, group)
        classes = []
        if count := min(count, int(np.count_nonzero(weights))):
            draws = np.random.default_rng(rng.getrandbits(64))
            classes = draws.choice(len(weights), count, replace=False, p=weights / weights.sum()).tolist()
        return Labels.join([texts, self.bank, self.labeller.draw_prompts(classes, rng)])

    def _place_objects(self, batch: Batch, columns: Labels) -> tuple[np.ndarray, np.ndarray]:
        targets = np.zeros(batch.boxes.shape[:2], np.int64)
        for row, labels in zip(targets, batch.labels, strict=True):
            row[: len(labels.keys)] = np.searchsorted(columns.keys, labels.keys)
        spared = targets[..., None] == np.arange(len(columns.keys))
        if self.settings.ignore_same_class:
            for image, objects in enumerate(batch.classes):
                for number, classes in enumerate(objects):
                    for class_row in classes:
                        spared[image, number] |= columns.classes == class_row
        for image, items in enumerate(batch.objects if batch.denied else ()):
            for number, item in enumerate(items):
                spared[image, number] &= ~np.isin(columns.keys, list(map(stable_hash, item.negatives)))
        return targets, spared
