"""Tiny inputs and recipes for every detector, with every Open Corpus addition switched on."""

import sys
from pathlib import Path

import numpy as np

from ovd_corpus.clip_files import clip_reference
from ovd_manifests.arrays import array_bytes
from ovd_manifests.corpus import CONCEPTS, EMBEDDINGS, Concept, Corpus, centroids_name, concepts_bytes
from ovd_manifests.manifest import Manifest, write_manifest
from ovd_manifests.store import Store
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.distributed import join_ranks
from ovd_trainer.models.parts.backbones import CLIPS
from ovd_trainer.recipe import load_recipe
from ovd_trainer.training.additions import OtherInputs
from ovd_trainer.training.loop import train
from tests.trainer.samples import WIDTH, embed, random_records, tiny_recipe, write_shards

KINDS = ("deformable_detr", "faster_rcnn", "centernet2", "frozen_clip")
CLIPS["clip-small"] = "RN50", (1, 1, 1, 1), 4, WIDTH
CLIP = "model.backbone.name=clip-small"
OFF = ("goat.weight=0", "occ.weight=0", "nce.weight=0", "alignment.batch=0")
_SHARED = [
    "steps=2",
    "batch=2",
    "goat={weight: 1, clusters: 3}",
    "occ={weight: 0.2, threshold: 0, scale: 1}",
    "optimizer={kind: sgd, lr: 0.001, clip_norm: 1, warmup_steps: 0, schedule: step}",
    "run={micro_batch: 1, log_every: 1, workers: 0, compile: false, precision: float32}",
]
_TWO_STAGE = [
    "model.backbone={name: test_resnet, pretrained: false, frozen_stages: 0}",
    "model={train_proposals: [20, 10], test_proposals: [20, 10], regions: 8, score_threshold: 0}",
    "augment={short_sides: [64], max_side: 96, flip: 0.5}",
    "alignment={batch: 2, shared_images: 2, proposals: 3}",
    "nce.clusters=3",
    "test={short_side: 64, max_side: 96, detections: 5}",
]


def open_recipe(kind, *overrides):
    if kind == "deformable_detr":
        return tiny_recipe(*_SHARED, *overrides)
    if kind == "frozen_clip":
        own = ["text_encoder=null", "model={width: 32, head_width: 32}", "nce.weight=0.2"]
        tower = "model.backbone={name: clip-small, frozen_stages: 4}"
        return load_recipe("frozen_clip", [*_SHARED, *_TWO_STAGE, *own, tower, *overrides])
    return load_recipe(f"demo_{kind}", [*_SHARED, *_TWO_STAGE, *overrides])


def masked_records(count):
    """Each mask is the triangle below its box's falling diagonal."""
    records = random_records(count)
    for item in (item for record in records for item in record.objects):
        x, y, width, height = item.bbox
        item.segmentation = [[x, y, x + width, y + height, x, y + height]]
    return records


def write_corpus(folder, encoder, names=("crimson", "lime", "navy", "gold", "teal"), width=WIDTH):
    store, embeddings = Store(folder), np.array([embed(name, width) for name in names])
    contents = {
        CONCEPTS: concepts_bytes([Concept(name, ["test"]) for name in names]),
        EMBEDDINGS: array_bytes(embeddings),
        centroids_name(3): array_bytes(embeddings[:3].astype(np.float32)),
    }
    files = {name: store.write(name, data) for name, data in contents.items()}
    settings, empty = {"template": "a photo of a {}"}, {"inputs": {}, "counts": {}, "seconds": {}}
    write_manifest(
        store,
        Manifest(kind="corpus", settings=settings, models={"text_encoder": encoder}, files=files, **empty),
    )
    return Corpus(store)


def write_inputs(folder, clip):
    encoder, captioned = clip_reference(clip), random_records(7, seed=3)
    for number, record in enumerate(captioned):
        record.objects, record.concepts = [], sorted({number % 4, number // 2 % 4})
        record.captions = [f"scene {number}", f"view {number}"]
    write_shards(folder / "boxes", masked_records(6), encoder=encoder, novel=["red"], benchmark="ov_coco")
    write_shards(folder / "captions", captioned, encoder=encoder)
    write_corpus(folder / "corpus", encoder)
    return open_inputs(folder)


def open_inputs(folder):
    return ShardSet(folder / "boxes"), OtherInputs(
        ShardSet(folder / "captions"), Corpus(Store(folder / "corpus"))
    )


if __name__ == "__main__":  # as one of several ranks
    (shards, others), out = open_inputs(Path(sys.argv[1])), Path(sys.argv[2])
    with join_ranks() as ranks:
        for kind in KINDS:
            train(open_recipe(kind, "steps=3"), shards, Store(out / kind), ranks, shards, others=others)
