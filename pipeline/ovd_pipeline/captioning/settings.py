"""The settings of captioning, which a dataset manifest or `--set` changes."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ovd_manifests.settings import Positive, Settings
from ovd_pipeline.captioning.questions import QUESTIONS, Question

CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Write a short caption for this image."
NAMING_PROMPT = "Write a short caption about the {name} in this image."


class CaptionSettings(Settings, frozen=True, kw_only=True):
    """Everything that a stored caption depends on, apart from the data."""

    captioner: str = CAPTIONER
    prompt: str = ""  # for chat models, where {name} stands for the class name; empty: the default below
    subject: Annotated[str, Meta(max_length=100)] = ""  # what the dataset is about: "chess"
    questions: Annotated[tuple[Question, ...], Meta(max_length=32)] = QUESTIONS
    style: Literal["region", "attribute", "relation", "scene"] = "region"  # for a style captioner
    prefix: Literal["name", "contains", "none"] = "name"
    weed: bool = True  # keep out talk about the picture, and lettering
    select: Literal["none", "clip"] = "none"
    candidates: Annotated[float, Meta(ge=1, le=16)] = 3  # with `select`, samples drawn for each one kept
    captions_per_object: Annotated[int, Meta(ge=0, le=128)] = 16  # 0 for descriptions alone
    margin: Annotated[float, Meta(ge=0, le=10)] = 0.2  # of the box's width and height, on each side
    max_tokens: Annotated[int, Meta(ge=2, le=72)] = 20  # after the name
    temperature: Annotated[float, Meta(gt=0, le=10)] = 0.8
    top_k: Positive = 50
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.95
    max_rounds: Annotated[int, Meta(ge=1, le=100)] = 8  # the first try and its retries
    seed: Annotated[int, Meta(ge=0)] = 0
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    merge_patches: bool | None = None  # in int8, spend less on small crops; null: only for descriptions alone

    def __post_init__(self) -> None:
        if not self.prompt:
            default = NAMING_PROMPT if self.prefix == "contains" else PROMPT
            msgspec.structs.force_setattr(self, "prompt", default)
        if self.merge_patches is None:
            msgspec.structs.force_setattr(self, "merge_patches", not self.captions_per_object)

    @property
    def selects(self) -> bool:
        return self.select == "clip" and self.captions_per_object > 0

    def in_context(self, prompt: str) -> str:
        return f"This image is about {self.subject}. {prompt}" if self.subject else prompt


CAPTION_KEYS = tuple(field.name for field in msgspec.structs.fields(CaptionSettings))
