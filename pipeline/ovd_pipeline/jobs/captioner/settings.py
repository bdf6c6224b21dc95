"""The settings of `train-captioner`. The defaults are the paper's."""

from typing import Annotated, Literal

from msgspec import Meta

from ovd_manifests.settings import Positive, Settings

SourceName = Literal["coco", "vg", "cc3m", "cc12m"]


class StyleSettings(Settings, frozen=True, kw_only=True):
    image_encoder: str = "ViT-L-14"
    language_model: str = "openai-community/gpt2"
    sources: list[SourceName] | None = None  # None: those under --data, or none beside --captions-from
    exclude: tuple[str, ...] = ("lvis_val", "ov_coco_val")  # datasets whose images are never trained on
    limit: Positive | None = None  # images from each source
    margin: Annotated[float, Meta(ge=0, le=10)] = 0.2
    held_out: Annotated[float, Meta(gt=0, lt=1)] = 0.05  # of the examples, up to 5,000
    epochs: Annotated[float, Meta(gt=0)] = 10
    warmup_epochs: Annotated[float, Meta(ge=0)] = 1
    learning_rate: Annotated[float, Meta(gt=0)] = 0.0016
    batch: Positive = 2048
    device_batch: Positive = 128  # the rest is accumulated
    max_tokens: Positive = 40  # of a caption; the rest is not learned
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
