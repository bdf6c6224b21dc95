"""What a recipe needs beyond boxes, checked and opened: a corpus, caption shards, masks and texts."""

from typing import NamedTuple

import numpy as np
import torch

from ovd_corpus.clip_files import same_encoder
from ovd_corpus.neighbours import open_classifier
from ovd_corpus.vectors import unit
from ovd_manifests.corpus import Corpus
from ovd_manifests.errors import UserError
from ovd_trainer.data.captions import Captions
from ovd_trainer.data.labels import Labeller, unit_means
from ovd_trainer.data.masks import SEARCHED_IMAGES, holds_masks
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.distributed import Ranks
from ovd_trainer.models.base import DetectionModel
from ovd_trainer.models.frozen_clip.tuning import BACKGROUNDS, CAPACITY
from ovd_trainer.models.frozen_clip.zero_shot import ZeroShot
from ovd_trainer.models.parts.open_corpus import Goat
from ovd_trainer.models.text import TextSide
from ovd_trainer.recipe import Recipe
from ovd_trainer.seeds import stable_hash


class OtherInputs(NamedTuple):
    caption_shards: ShardSet | None = None
    corpus: Corpus | None = None


class Additions:
    def __init__(
        self,
        recipe: Recipe,
        shards: ShardSet,
        labeller: Labeller,
        text: TextSide,
        others: OtherInputs,
        ranks: Ranks,
    ) -> None:
        self.recipe = recipe
        self.shards = shards
        self.labeller = labeller
        self.text = text
        self.ranks = ranks
        caption_shards, self.corpus = _needed(recipe, shards, text, others, ranks)
        self.fingerprints: dict[str, int] = {}
        self.captions: Captions | None = None
        self.shifts: np.ndarray | None = None  # OCC: how far its neighbours move each class
        if self.corpus:
            files = sorted(self.corpus.manifest.files.items())
            self.fingerprints["--corpus"] = stable_hash(*(info.sha256 for _, info in files))
        if caption_shards:
            self.fingerprints["--caption-shards"] = caption_shards.fingerprint
            centroids = (
                self.corpus.centroids(recipe.nce.clusters) if self.corpus and recipe.nce.weight else None
            )
            self.captions = Captions(caption_shards, recipe, centroids)
        if recipe.occ.weight:
            self.shifts = ranks.on_first(self._class_shifts)

    def add_open_texts(self, vocabulary: Vocabulary) -> None:
        """Each label moves as its class does, so a class's own embedding becomes exactly OCC's."""
        if self.shifts is not None:
            moved = unit(vocabulary.embeddings.numpy() + self.shifts[vocabulary.classes.numpy()])
            vocabulary.open_embeddings = torch.from_numpy(moved)
            vocabulary.open_weight = self.recipe.occ.weight

    def install(self, model: DetectionModel) -> None:
        """Give a new run's model the texts that it keeps among its weights."""
        for module in model.modules():
            if isinstance(module, Goat):
                module.aim(self._goat_vectors())
            elif isinstance(module, ZeroShot):
                module.remember(self._trained(CAPACITY), self.ranks.on_first(self._backgrounds))

    def _goat_vectors(self) -> np.ndarray:
        if self.corpus and self.recipe.goat.train_vectors == "corpus":
            return self.corpus.centroids(self.recipe.goat.clusters)
        return self._trained()

    def _trained(self, limit: int | None = None) -> np.ndarray:
        """The classes that have boxes, most frequent first."""
        counts = np.array([each.object_count for each in self.shards.classes])
        rows = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        prompts = self.shards.prompts() if self.labeller.uses_stored else self.labeller.prompts
        return unit_means(prompts[rows[:limit]])

    def _backgrounds(self) -> np.ndarray:
        return unit(self.text.mean_prompts(BACKGROUNDS))

    def _class_shifts(self) -> np.ndarray:
        assert self.corpus
        own = unit_means(self.labeller.prompts)
        occ = self.recipe.occ
        encoder = self.text.encoder
        names = self.labeller.names
        found = open_classifier(self.corpus, encoder, names, own, occ.neighbours, occ.threshold, occ.scale)
        self.ranks.say(found.summary())
        return found.embeddings - own


def _needed(
    recipe: Recipe, shards: ShardSet, text: TextSide, others: OtherInputs, ranks: Ranks
) -> OtherInputs:
    """The inputs that the recipe uses, which must all be there."""
    uses = {
        "goat.weight": recipe.goat.weight and recipe.goat.train_vectors == "corpus",
        "occ.weight": recipe.occ.weight,
        "nce.weight": recipe.nce.weight,
    }
    for_corpus = " and ".join(name for name, used in uses.items() if used)
    for_captions = "alignment.batch" if recipe.alignment.batch else ""
    for option, given, setting, source in (
        ("--corpus", others.corpus, for_corpus, "corpus-clusters"),
        ("--caption-shards", others.caption_shards, for_captions, "shards cc3m"),
    ):
        if setting and not given:
            raise UserError(
                f"the recipe sets {setting}, so it needs {option}, as from `ovd-pipeline {source}`"
            )
        if given and not same_encoder(given.text_encoder, text.reference):
            raise UserError(
                f"{option} was embedded with {given.text_encoder.name}, but the detector's texts with "
                f"{text.reference.name}: build it again with --set text_encoder={text.reference.name}"
            )
        if given and not setting:
            ranks.say(f"This recipe has no use for {option}.")
    if 0 < recipe.alignment.batch < ranks.size:
        raise UserError(f"alignment.batch is {recipe.alignment.batch}, too few images for {ranks.size} ranks")
    if recipe.has_masks and not ranks.on_first(lambda: holds_masks(shards)):
        raise UserError(
            f"the recipe trains a mask head, but {shards.url} has no masks in its first "
            f"{min(shards.images, SEARCHED_IMAGES):,} images: do without, with --set model.masks=false"
        )
    return OtherInputs(others.caption_shards if for_captions else None, others.corpus if for_corpus else None)
