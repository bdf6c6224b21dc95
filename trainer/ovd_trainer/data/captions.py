"""Image-caption shards: the words and the caption that each image is aligned with, and their negatives."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ovd_corpus.neighbours import nearest_clusters
from ovd_manifests.errors import UserError
from ovd_manifests.shards import Sample
from ovd_trainer.data.batches import Tensors
from ovd_trainer.data.labels import Labels, LabelSource, unit_means
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.recipe import Recipe
from ovd_trainer.seeds import stable_hash

CAPTION = -1  # the class of a label that is a whole caption


@dataclass
class Texts(Tensors):
    embeddings: Tensor  # float16 [texts, width]
    own: Tensor  # bool [images, texts]
    negative: Tensor  # bool [images, texts]


@dataclass
class CaptionTexts(Tensors):
    """What a micro-batch of caption images is scored against."""

    words: Texts
    captions: Texts
    centroids: Tensor | None  # NCE's, [clusters, width]
    word_clusters: Tensor | None  # int64 [words]
    proposals: int  # of each image, to match its words among
    weights: dict[str, float]  # of each loss, already divided by the step's caption images


class Captions(LabelSource):
    def __init__(self, shards: ShardSet, recipe: Recipe, centroids: np.ndarray | None) -> None:
        if not shards.manifest.counts.get("image_captions"):
            raise UserError(
                f"--caption-shards {shards.url} has no captions of whole images: "
                "build such shards with `ovd-pipeline shards coco_captions` or `cc3m`"
            )
        self.shards = shards
        self.settings = recipe.alignment
        self.nce_weight = recipe.nce.weight
        self.recipe = replace(  # as the loader should see it
            recipe,
            seed=stable_hash(recipe.seed, "captions"),
            batch=self.settings.batch,
            augment=self.settings.augment,
            data=replace(recipe.data, repeat_threshold=0.0),
        )
        words = unit_means(shards.prompts())
        self.words = words.astype(np.float16)
        self.centroids = centroids
        self.clusters = None if centroids is None else nearest_clusters(words, centroids)

    def draw(self, sample: Sample, objects: Sequence[int], rng: random.Random) -> Labels:
        """One of the image's captions, then the concepts of them all."""
        captions = sample.record.captions
        concepts = sample.record.concepts
        number = rng.randrange(len(captions))
        return Labels.unspelt(
            np.array([stable_hash(captions[number]), *concepts], np.int64),
            np.array([CAPTION, *concepts], np.int64),
            np.concatenate([sample.embeddings[None, number - len(captions)], self.words[concepts]]),
        )

    def texts(self, step_labels: Sequence[Labels], places: range) -> CaptionTexts:
        """For the images at these places in the step. Negatives come from their groups, on any rank."""
        size = self.settings.shared_images
        images = np.array(places)[:, None]
        members = range(places[0] // size * size, min((places[-1] // size + 1) * size, len(step_labels)))
        labels = Labels.join([step_labels[image] for image in members])
        owners = np.repeat(members, [len(step_labels[image].keys) for image in members])
        lacked = np.stack([~np.isin(labels.keys, step_labels[image].keys) for image in places])
        own = owners == images
        negative = (owners // size == images // size) & lacked

        def among(columns: np.ndarray) -> Texts:
            arrays = labels.embeddings[columns], own[:, columns], negative[:, columns]
            return Texts(*map(torch.from_numpy, arrays))

        is_word = labels.classes != CAPTION
        word_weight = self.settings.word_weight / len(step_labels)
        weights = {"word": word_weight, "caption": self.settings.caption_weight / len(step_labels)}
        centroids = clusters = None
        if self.centroids is not None and self.clusters is not None:
            centroids, clusters = map(
                torch.from_numpy, (self.centroids, self.clusters[labels.classes[is_word]])
            )
            weights["nce"] = word_weight * self.nce_weight
        return CaptionTexts(
            among(is_word), among(~is_word), centroids, clusters, self.settings.proposals, weights
        )
