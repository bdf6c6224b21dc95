"""The settings of `captions` and `shards` that any dataset manifest may change."""

from typing import Annotated

from msgspec import Meta

from ovd_manifests.settings import Positive
from ovd_pipeline.captioning.settings import CaptionSettings


class ShardSettings(CaptionSettings, frozen=True, kw_only=True):
    text_encoder: str = "RN50"
    mean_prompt: bool = False  # also store the mean of CLIP's 80 templates, for baselines
    shard_images: Annotated[int, Meta(ge=1, le=100_000)] | None = None  # None: to suit the hardware
    unit_objects: Positive | None = None
    batch_objects: Positive | None = None
    threads: Positive | None = None  # for each worker
    server_requests: Annotated[int, Meta(ge=1, le=256)] = 8  # to a served captioner at once, by each worker
    server_samples: Annotated[int, Meta(ge=1, le=256)] = 4  # in a request; llama.cpp needs as many slots
    workers_per_gpu: Positive = 1
    compile: bool = True  # these three apply on a GPU, if they agree with the plain form at start-up
    triton: bool = True
    cuda_graphs: bool = True
    max_missing: Annotated[float, Meta(ge=0, le=1)] = 0.2  # the share of images that may be absent
    max_lost: Annotated[float, Meta(ge=0, le=1)] = 0.5  # the share of objects that may be unusable
