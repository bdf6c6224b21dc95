"""Each object's fixed set of labels, and the one drawn at a visit."""

import random
from collections.abc import Sequence
from itertools import accumulate, cycle, islice, product
from typing import NamedTuple, Protocol

import numpy as np
import yaml

from ovd_corpus.vectors import unit
from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, ObjectRecord, all_captions, described_phrases
from ovd_manifests.shards import Sample
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.recipe import LabelSettings
from ovd_trainer.seeds import seeded, stable_hash


class Labels(NamedTuple):
    """Texts, a row each."""

    keys: np.ndarray  # int64, equal for equal texts
    classes: np.ndarray  # int64, the class that the text names
    embeddings: np.ndarray  # float16 unit vectors; zero where the detector embeds the text itself
    texts: np.ndarray  # of str: a caption, a description, or for a prompt the name of its class

    @staticmethod
    def empty(width: int, rows: int = 0) -> "Labels":
        return Labels.unspelt(
            np.zeros(rows, np.int64), np.zeros(rows, np.int64), np.zeros((rows, width), np.float16)
        )

    @staticmethod
    def unspelt(keys: np.ndarray, classes: np.ndarray, embeddings: np.ndarray) -> "Labels":
        """With blank texts, for detectors that need only the embeddings."""
        return Labels(keys, classes, embeddings, np.full(len(keys), "", object))

    @staticmethod
    def join(parts: Sequence["Labels"]) -> "Labels":
        return Labels(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: np.ndarray | slice) -> "Labels":
        return Labels(*(column[rows] for column in self))

    def distinct(self) -> "Labels":
        """One row for each text, sorted by key."""
        return self.take(np.unique(self.keys, return_index=True)[1])


class Prompt(NamedTuple):
    class_row: int
    template: int


Choice = (
    int | str | Prompt
)  # the number of one of the object's captions, one of its descriptions, or a prompt


class LabelSource(Protocol):
    def draw(self, sample: Sample, objects: Sequence[int], rng: random.Random) -> Labels: ...

    def denied(self, sample: Sample, objects: Sequence[int]) -> Labels | None:
        """Texts that are false of some of these objects."""
        return None


def unit_means(prompts: np.ndarray) -> np.ndarray:
    """[classes, templates, width] to a float32 unit vector for each class."""
    return unit(prompts.mean(axis=1, dtype=np.float32))


class Labeller(LabelSource):
    def __init__(
        self, shards: ShardSet, settings: LabelSettings, seed: int, own_prompts: np.ndarray | None = None
    ) -> None:
        """With `own_prompts`, the detector has a text space of its own, so no stored embedding is used."""
        _check_captions(shards, settings)
        self.settings = settings
        self.seed = seed
        # Captions that CLIP selected are stored best first. Others are in no order that matters.
        self.best_first = shards.manifest.settings.get("select") == "clip"
        self.names = [each.name for each in shards.classes]
        self.uses_stored = own_prompts is None
        self.prompts = shards.prompts(settings.mean_prompt) if own_prompts is None else own_prompts
        if settings.ensemble_prompts:
            self.prompts = unit_means(self.prompts)[:, None].astype(np.float16)
        _, self.templates, self.width = self.prompts.shape

    def label_set(self, image_id: str, item: ObjectRecord) -> list[Choice]:
        """The same at every visit. Prompts make up for missing captions, unless the recipe has none."""
        settings = self.settings
        rng = seeded(self.seed, "label set", image_id, item.id)
        prompts = [Prompt(*pair) for pair in product(item.classes, range(self.templates))]
        if settings.mean_prompt:
            return list(prompts)
        rng.shuffle(prompts)
        rows = range(min(settings.captions, len(item.captions)) if self.best_first else len(item.captions))
        choices: list[Choice] = [*sorted(rng.sample(rows, min(settings.captions, len(rows))))]
        if settings.prompts or not choices:
            choices += islice(cycle(prompts), settings.captions + settings.prompts - len(choices))
        if settings.descriptions:
            shuffled = rng.sample(item.descriptions, len(item.descriptions))
            choices += islice(cycle(shuffled), settings.descriptions)
        return rng.sample(choices, min(settings.keep, len(choices))) if settings.keep else choices

    def draw(self, sample: Sample, objects: Sequence[int], rng: random.Random) -> Labels:
        """A label for each of these objects of the sample."""
        record = sample.record
        labels = Labels.empty(self.width, len(objects))
        first_rows = [0, *accumulate(len(item.captions) for item in record.objects)]
        for row, number in enumerate(objects):
            item = record.objects[number]
            choice = rng.choice(self.label_set(record.id, item))
            if isinstance(choice, Prompt):
                self._put_prompt(labels, row, choice)
            elif isinstance(choice, str):
                self._put_text(labels, row, item, choice, sample, _phrase_rows(record)[choice])
            else:
                self._put_text(labels, row, item, item.captions[choice], sample, first_rows[number] + choice)
        return labels

    def denied(self, sample: Sample, objects: Sequence[int]) -> Labels | None:
        if not self.settings.descriptions:
            return None
        items = (sample.record.objects[number] for number in objects)
        owners = {text: item for item in items for text in item.negatives}
        stored_rows = _phrase_rows(sample.record)
        labels = Labels.empty(self.width, len(owners))
        for row, (text, item) in enumerate(owners.items()):
            self._put_text(labels, row, item, text, sample, stored_rows[text])
        return labels

    def draw_prompts(self, classes: Sequence[int], rng: random.Random) -> Labels:
        labels = Labels.empty(self.width, len(classes))
        for row, class_row in enumerate(classes):
            self._put_prompt(labels, row, Prompt(class_row, rng.randrange(self.templates)))
        return labels

    def _put_prompt(self, labels: Labels, row: int, prompt: Prompt) -> None:
        labels.keys[row] = stable_hash(self.names[prompt.class_row], prompt.template)
        labels.classes[row] = prompt.class_row
        labels.embeddings[row] = self.prompts[prompt]
        labels.texts[row] = self.names[prompt.class_row]

    def _put_text(
        self, labels: Labels, row: int, item: ObjectRecord, text: str, sample: Sample, stored_row: int
    ) -> None:
        labels.keys[row] = stable_hash(text)
        labels.classes[row] = item.classes[0]
        labels.texts[row] = text
        if self.uses_stored:
            labels.embeddings[row] = sample.embeddings[stored_row]


def _phrase_rows(record: ImageRecord) -> dict[str, int]:
    """Where a sample's embeddings hold each description and negative."""
    return {text: row for row, text in enumerate(described_phrases(record), len(all_captions(record)))}


def _check_captions(shards: ShardSet, settings: LabelSettings) -> None:
    if settings.require_captions and settings.captions and "captioner" not in shards.manifest.models:
        raise UserError(
            f"the recipe trains on pseudo captions, but {shards.url} has none: build it with "
            "`ovd-pipeline captions`, or train on prompts alone with --set labels.captions=0"
        )
    for key, wanted in settings.made_with.items():
        found = shards.manifest.settings.get(key)
        if found != (
            yaml.safe_load(wanted) if isinstance(found, int | float) and isinstance(wanted, str) else wanted
        ):
            raise UserError(
                f"the recipe needs shards made with --set {key}={wanted}; {shards.url} has {found}"
            )
