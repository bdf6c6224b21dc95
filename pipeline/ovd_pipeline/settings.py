"""The settings of `captions` and `shards`, which a dataset manifest or `--set` changes, and of the corpus."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ovd_manifests.settings import Settings

Positive = Annotated[int, Meta(ge=1)]
CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Write a short caption for this image."
NAMING_PROMPT = "Write a short caption about the {name} in this image."


class CaptionSettings(Settings, frozen=True, kw_only=True):
    """Everything that a stored caption depends on, apart from the data."""

    captioner: str = CAPTIONER
    prompt: str = ""  # for chat models, where {name} stands for the class name; empty: the default below
    style: Literal["region", "attribute", "relation", "scene"] = "region"  # for a style captioner
    prefix: Literal["name", "contains", "none"] = "name"
    weed: bool = True  # keep out talk about the picture, and lettering
    select: Literal["none", "clip"] = "none"
    candidates: Annotated[float, Meta(ge=1, le=16)] = 3  # with `select`, samples drawn for each one kept
    captions_per_object: Annotated[int, Meta(ge=1, le=128)] = 16
    margin: Annotated[float, Meta(ge=0, le=10)] = 0.2  # of the box's width and height, on each side
    max_tokens: Annotated[int, Meta(ge=2, le=72)] = 20  # after the name
    temperature: Annotated[float, Meta(gt=0, le=10)] = 0.8
    top_k: Positive = 50
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.95
    max_rounds: Annotated[int, Meta(ge=1, le=100)] = 8  # the first try and its retries
    seed: Annotated[int, Meta(ge=0)] = 0
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"

    def __post_init__(self) -> None:
        if not self.prompt:
            default = NAMING_PROMPT if self.prefix == "contains" else PROMPT
            msgspec.structs.force_setattr(self, "prompt", default)


class RunSettings(CaptionSettings, frozen=True, kw_only=True):
    text_encoder: str = "RN50"
    mean_prompt: bool = False  # also store the mean of CLIP's 80 templates, for baselines
    shard_images: Annotated[int, Meta(ge=1, le=100_000)] | None = None  # None: to suit the hardware
    unit_objects: Positive | None = None
    batch_objects: Positive | None = None
    threads: Positive | None = None  # for each worker
    max_missing: Annotated[float, Meta(ge=0, le=1)] = 0.2  # the share of images that may be absent


CAPTION_KEYS = tuple(field.name for field in msgspec.structs.fields(CaptionSettings))


class CorpusSettings(Settings, frozen=True, kw_only=True):
    text_encoder: str = "RN50"
    template: Annotated[str, Meta(pattern=r"\{\}")] = "a photo of a {}"
    frequency_above: Annotated[int, Meta(ge=0)] = 100  # mentions within one caption source
    imagenet: bool = True  # include ImageNet-21k's names
    stand_in: bool | None = None  # None: when there is ImageNet but no captions
    clusters: Annotated[tuple[Positive, ...], Meta(min_length=1)] | Positive = (128, 1024)
    iterations: Positive = 12
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    threads: Positive | None = None  # for each worker

    @property
    def cluster_counts(self) -> list[int]:
        return sorted(set(self.clusters)) if isinstance(self.clusters, tuple) else [self.clusters]
