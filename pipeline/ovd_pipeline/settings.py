"""The settings of `captions` and `shards`. A dataset manifest and `--set` can change any of them."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ovd_manifests.settings import Settings

Positive = Annotated[int, Meta(ge=1)]


class CaptionSettings(Settings, frozen=True, kw_only=True):
    """Everything that a stored caption depends on, apart from the data."""

    captioner: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    prompt: str = "Write a short caption for this image."
    prefix: Literal["name", "none"] = "name"
    captions_per_object: Annotated[int, Meta(ge=1, le=128)] = 16
    margin: Annotated[float, Meta(ge=0, le=10)] = 0.2  # of the box's width and height, on each side
    max_tokens: Annotated[int, Meta(ge=2, le=72)] = 20  # after the name
    temperature: Annotated[float, Meta(gt=0, le=10)] = 0.8
    top_k: Positive = 50
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.95
    max_rounds: Annotated[int, Meta(ge=1, le=100)] = 8  # the first try and its retries
    seed: Annotated[int, Meta(ge=0)] = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"


class RunSettings(CaptionSettings, frozen=True, kw_only=True):
    text_encoder: str = "RN50"
    mean_prompt: bool = False  # also store the mean of CLIP's 80 templates, for baselines
    shard_images: Annotated[int, Meta(ge=1, le=100_000)] | None = None  # None: to suit the hardware
    unit_objects: Positive | None = None
    batch_objects: Positive | None = None
    threads: Positive | None = None  # for each worker
    max_missing: Annotated[float, Meta(ge=0, le=1)] = 0.2  # the share of images that may be absent


CAPTION_KEYS = tuple(field.name for field in msgspec.structs.fields(CaptionSettings))
