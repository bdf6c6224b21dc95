"""Every setting of a training run. The defaults are those of Pseudo Caption Labels (PCL)."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, field

from ovd_manifests.settings import Settings, find_yaml, read_yaml, resolve

DEFAULT_THRESHOLD = 0.3  # the lowest score that `detect` reports

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Side = Annotated[int, Meta(ge=32)]
Weight = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, lt=1)]


class BackboneSettings(Settings, frozen=True):
    name: str = "swin-t"  # swin-t, swin-b, swin-l, or one of timm's ResNets, such as resnet50.a1_in1k
    pretrained: bool = True
    frozen_stages: Annotated[int, Meta(ge=0, le=4)] = 0  # from 1, the stem is frozen too
    drop_path: Rate = 0.2  # Swin only


class DetrSettings(Settings, frozen=True, tag_field="kind", tag="deformable_detr"):
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    width: Annotated[int, Meta(ge=32, multiple_of=32)] = 256
    heads: Positive = 8
    points: Positive = 4
    feed_forward: Positive = 1024
    encoder_layers: Positive = 6
    decoder_layers: Positive = 6
    queries: Positive = 300
    dropout: Rate = 0.1
    logit_scale: float = 25.0  # logit = logit_scale * cosine + logit_bias
    logit_bias: float = -7.5
    class_loss: Literal["focal", "cross_entropy"] = "focal"
    class_weight: Weight = 2.0
    l1_weight: Weight = 5.0
    giou_weight: Weight = 2.0

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"`heads` ({self.heads}) must divide `width` ({self.width})")


class AugmentSettings(Settings, frozen=True):
    flip: Share = 0.5
    short_sides: Annotated[tuple[Side, ...], Meta(min_length=1)] = tuple(range(480, 801, 32))
    max_side: Side = 1333
    crop: Share = 0.5  # how often an image is cropped before it is resized
    jitter: tuple[Weight, Weight] | None = None  # instead: large-scale jitter within a square of max_side


class DataSettings(Settings, frozen=True):
    repeat_threshold: Share = 0.0  # repeat images with a class that is in less than this share of images
    shuffle_megabytes: Positive = 128  # how much of the shards each stream shuffles at a time


class LabelSettings(Settings, frozen=True):
    captions: Count = 16
    prompts: Count = 4
    keep: Positive | None = None  # each object keeps only this many of those labels
    mean_prompt: bool = False  # instead: the mean embedding of CLIP's 80 templates
    require_captions: bool = False  # refuse shards without pseudo captions, rather than use prompts alone
    made_with: dict[str, str | float] = field(default_factory=dict)  # pipeline settings they must have

    def __post_init__(self) -> None:
        if not (self.captions or self.prompts or self.mean_prompt):
            raise ValueError("`captions` and `prompts` cannot both be 0")


class NegativeSettings(Settings, frozen=True):
    shared_images: Positive = 64  # images whose targets are negatives for one another
    sampled_classes: Count = 0  # further classes for each such group, by the root of their image count
    bank_size: Count = 200
    bank_turnover: Count = 10  # oldest entries replaced at each optimiser step
    ignore_same_class: bool = True  # an object's query is not pushed away from other labels of its class


class OptimizerSettings(Settings, frozen=True):
    kind: Literal["adamw", "sgd"] = "adamw"
    lr: Weight = 2e-4
    slow_lr_factor: Weight = 0.1  # for the backbone, and whatever else the detector names as slow
    weight_decay: Weight = 1e-4
    momentum: Rate = 0.9
    clip_norm: Annotated[float, Meta(gt=0)] | None = 0.1
    clip_value: Annotated[float, Meta(gt=0)] | None = None
    warmup_steps: Count = 0
    schedule: Literal["step", "cosine"] = "step"
    decay_steps: tuple[Count, ...] = (65_000,)  # `step` divides the rate by ten after each


class InferenceSettings(Settings, frozen=True):
    short_side: Side = 800
    max_side: Side = 1333
    detections: Positive = 300  # for each image
    ensemble: Literal["logits", "embeddings"] = "logits"  # `embeddings` rescales the prompts' mean to unit


class RunSettings(Settings, frozen=True):
    """How the work is carried out. These may change when a run resumes."""

    micro_batch: Positive = 4  # the most images on a device at once
    workers: Count | None = None  # loader processes for each rank: 4 with a GPU, otherwise none
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool | None = None  # on with a GPU
    log_every: Positive = 20
    checkpoint_every: Positive = 1000
    keep_checkpoints: Positive = 2
    evaluate_every: Positive = 5000


class Recipe(Settings, frozen=True):
    text_encoder: str | None = None  # which one the shards must have; any, if null
    seed: Count = 0
    steps: Positive = 80_000
    batch: Positive = 128  # images in an optimiser step, on any number of devices
    model: DetrSettings = field(default_factory=DetrSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    data: DataSettings = field(default_factory=DataSettings)
    labels: LabelSettings = field(default_factory=LabelSettings)
    negatives: NegativeSettings = field(default_factory=NegativeSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    test: InferenceSettings = field(default_factory=InferenceSettings)
    run: RunSettings = field(default_factory=RunSettings)


def load_recipe(name: str, overrides: Iterable[str] | None = None) -> Recipe:
    """A bundled recipe or a YAML file, with `key=value` overrides."""
    return resolve(Recipe, read_yaml(find_yaml(name, "recipes"), "recipes"), overrides, f"recipe {name}")
