"""Captioning and describing random crops with a random captioner, as a worker would."""

import copy
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ovd_corpus.fast_paths import TOLERANCES, FastPaths, median_seconds
from ovd_pipeline.captioning.interface import Crop, Request
from ovd_pipeline.captioning.loading import captioner_dtype
from ovd_pipeline.captioning.local import LocalWriter
from ovd_pipeline.captioning.pretrained import Pretrained
from ovd_pipeline.captioning.smolvlm import SmolVLM
from ovd_pipeline.datasets.loading import prefetch
from ovd_pipeline.datasets.shard_settings import ShardSettings
from ovd_pipeline.doctor.baseline import Generate
from ovd_pipeline.doctor.random_captioner import SIDE, random_model, random_processor

NAMES = ["cup", "man", "dog", "window", "street light", "chair", "shirt", "tree"]
CROP_SIDE = 160


class Depth(NamedTuple):
    vision: int
    text: int


class Patient:
    """The captioner on its fast paths, and an untouched copy."""

    def __init__(self, settings: ShardSettings, depth: Depth, device: torch.device, paths: FastPaths) -> None:
        self.settings = settings
        self.paths = paths
        processor = random_processor(f"User Assistant A An {NAMES} {settings}")
        model = random_model(processor, *depth, device).to(captioner_dtype(settings, device))
        paths.note_precision(model.dtype)
        self.plain = Pretrained(copy.deepcopy(model), processor, settings.prompt)
        self.writer = LocalWriter(SmolVLM(model, processor, settings.prompt), settings)
        self.writer.speed_up(paths, settings.compile, settings.triton, settings.cuda_graphs)
        pixels = np.random.default_rng(0).integers(0, 256, (CROP_SIDE, CROP_SIDE, 3), np.uint8)
        self.picture = Image.fromarray(pixels)

    def rate(self, size: int, batches: int, threads: int) -> float:
        """Objects a second. Crops are resized on threads meanwhile, and the first batch is not waited for."""

        def prepare(number: int) -> Crop:
            return Crop(str(number), NAMES[number % len(NAMES)], self.writer.prepare(self.picture))

        crops = (
            prefetch(prepare, range(at * size, (at + 1) * size), threads, 2 * threads)
            for at in range(batches)
        )
        starts = []
        for batch in prefetch(list, crops, threads=1, ahead=1):
            starts.append(time.perf_counter())
            self.writer.write(batch)
        return size * batches / (time.perf_counter() - starts[0])

    def baseline_rate(self, size: int) -> float:
        generate = Generate(self.plain, self.settings)
        work = partial(generate.caption, (NAMES * size)[:size], [self.picture] * size)
        return size / min(median_seconds(work, calls=1) for _ in range(2))

    @torch.inference_mode()
    def prove_whole(self) -> None:
        """The logits after a prompt and after one more token, against the model's own forward pass."""
        captioner = self.writer.captioner
        picture = self.picture.resize((SIDE, SIDE))
        token = self.plain.tokenizer(" dog").input_ids[-1]

        def fast() -> torch.Tensor:
            decoding = captioner.start([Request(captioner.prepare(picture), "cup", " A cup")] * 2, 1, 1)
            first = decoding.restart()[1]
            return torch.stack([first, decoding.step(np.array([1]), np.array([token]))[0]])

        def plain() -> Any:
            inputs = self.plain.inputs_for(Request(picture, "cup", " A cup dog"))
            return self.plain.model(**inputs).logits[0, -2:]

        whole = FastPaths()  # untimed, since the two do different amounts of work
        whole.prove("whole captioner", fast, plain, TOLERANCES[self.plain.model.dtype])
        self.paths.proofs |= whole.proofs
