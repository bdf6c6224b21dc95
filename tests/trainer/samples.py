"""Small shard sets of coloured boxes, and a recipe small enough to train in a test."""

import io
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from ovd_manifests.arrays import array_bytes
from ovd_manifests.classes import CLASSES, MEAN_PROMPTS, PROMPTS, ClassRecord, write_classes
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import Manifest, ModelRef, write_manifest
from ovd_manifests.records import ImageRecord, ObjectRecord, all_captions, described_phrases
from ovd_manifests.shards import Sample, shard_name, write_shard
from ovd_manifests.store import Store
from ovd_trainer.data.labels import Labeller
from ovd_trainer.data.loader import load_steps, plan_position
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.streams import Streams
from ovd_trainer.distributed import Ranks
from ovd_trainer.recipe import load_recipe

CPU = Ranks(torch.device("cpu"))
COLOURS = {"red": (230, 20, 20), "green": (20, 200, 20), "blue": (20, 20, 230), "yellow": (230, 230, 20)}
NAMES = list(COLOURS)
WIDTH = 32
ENCODER = ModelRef("RN50", "a" * 40)
TINY = [
    "steps=4",
    "batch=4",
    "model.backbone={name: test_resnet, pretrained: false, frozen_stages: 0}",
    "model={width: 32, heads: 2, feed_forward: 32, encoder_layers: 1, decoder_layers: 2}",
    "model={queries: 10, dropout: 0.1}",
    "augment={short_sides: [64, 80], max_side: 96, crop: 0.5}",
    "negatives={shared_images: 2, bank_size: 6, bank_turnover: 2}",
    "test={short_side: 64, max_side: 96, detections: 10}",
    "run={micro_batch: 2, log_every: 1, workers: 0, compile: false, precision: float32}",
]


def tiny_recipe(*overrides):
    return load_recipe("demo", [*TINY, *overrides])


def tiny_options(*overrides):
    return [part for override in (*TINY, *overrides) for part in ("--set", override)]


def load_or_skip(backbone):
    """Only a failure to download skips the test. Weights that do not fit fail it."""
    try:
        backbone.fetch()
    except UserError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    backbone.load_pretrained()


def embed(text, width=WIDTH):
    """A unit vector that belongs to this text alone."""
    vector = np.random.default_rng(zlib.crc32(text.encode())).normal(size=width)
    return (vector / np.linalg.norm(vector)).astype(np.float16)


def random_records(count, captions=3, seed=0):
    """Images with one or two boxes that do not overlap, except that every fifth has none."""
    rng, records = np.random.default_rng(seed), []
    for number in range(count):
        width, height = [(96, 64), (64, 80)][number % 2]
        objects = []
        for half in range(0 if number % 5 == 4 else int(rng.integers(1, 3))):
            row, (x, y) = int(rng.integers(len(NAMES))), rng.integers(0, 8, 2).tolist()
            box = (half * width // 2 + x, 10 + y, int(rng.integers(16, 24)), int(rng.integers(20, 40)))
            texts = [f"{NAMES[row]} thing {number}.{half}.{each}" for each in range(captions)]
            objects.append(ObjectRecord(f"{number}-{half}", [NAMES[row]], [row], box, captions=texts))
        records.append(ImageRecord(str(number + 1), f"{number}.png", width, height, objects))
    return records


def paint(record):
    grey = np.random.default_rng(zlib.crc32(record.id.encode())).integers(
        100, 130, (record.height, record.width)
    )
    image = Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    for item in record.objects:
        x, y, width, height = map(int, item.bbox)
        image.paste(COLOURS[item.names[0]], (x, y, x + width, y + height))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def write_shards(
    url,
    records,
    sizes=None,
    encoder=ENCODER,
    prompts=None,
    novel=(),
    benchmark=None,
    mean=True,
    picture=paint,
    width=WIDTH,
    names=NAMES,
):
    def embed_all(texts):
        return np.array([embed(text, width) for text in texts], np.float16).reshape(-1, width)

    store, files, shards = Store(url), {}, {}
    for number, size in enumerate(sizes or [len(records)]):
        first, name = sum(shards.values()), shard_name(number)
        samples = [
            Sample(picture(each), each, embed_all([*all_captions(each), *described_phrases(each)]))
            for each in records[first : first + size]
        ]
        with store.create(name) as file:
            write_shard(file, number, samples)
        files[name], shards[name] = store.file_info(name), size
    rows = [[row for item in each.objects for row in item.classes] for each in records]
    objects, images = (
        Counter(row for each in rows for row in each),
        Counter(row for each in rows for row in set(each)),
    )
    classes = [
        ClassRecord(str(10 * row + 10), name, name, objects[row], images[row], name in novel)
        for row, name in enumerate(names)
    ]
    if prompts is None:
        prompts = np.array([embed_all(f"{template} {name}" for template in range(7)) for name in names])
    files[CLASSES] = write_classes(store, classes)
    files[PROMPTS] = store.write(PROMPTS, array_bytes(prompts.astype(np.float16)))
    if mean:
        files[MEAN_PROMPTS] = store.write(MEAN_PROMPTS, array_bytes(embed_all(names)))
    counts = {"image_captions": sum(len(each.captions) for each in records)}
    counts["objects"] = sum(len(each.objects) for each in records)
    empty = {"settings": {}, "inputs": {}, "counts": counts, "seconds": {}}
    models = {"text_encoder": encoder}
    write_manifest(
        store,
        Manifest(kind="shards", models=models, files=files, shards=shards, benchmark=benchmark, **empty),
    )
    return ShardSet(url)


def open_loader(shards, recipe, ranks=CPU, position=None, step=0):
    position = position or plan_position(recipe, ranks, shards.images)
    streams = Streams(shards, recipe, Labeller(shards, recipe.labels, recipe.seed), position.layout)
    return load_steps(streams, position.cursors, step, ranks)
