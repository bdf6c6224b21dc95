"""Every setting of a training run. The defaults are those of Pseudo Caption Labels (PCL)."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from ovd_manifests.settings import Settings, find_yaml, merge, read_yaml, resolve

# A run that sizes itself shows this many images, times the square root of the number that there are.
VISITS_PER_ROOT = 100
LEAST_EPOCHS = 3
LEAST_VISITS = 800
VALIDATIONS = 4

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Side = Annotated[int, Meta(ge=32)]
Weight = Annotated[float, Meta(ge=0)]
Scale = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, lt=1)]
Overlap = Annotated[float, Meta(gt=0, le=1)]  # intersection over union
Width = Annotated[int, Meta(ge=32, multiple_of=32)]


class BackboneSettings(Settings, frozen=True):
    name: str = "swin-t"  # swin-t, swin-b, swin-l, clip-rn50, or a timm ResNet, such as resnet50.a1_in1k
    pretrained: bool = True
    frozen_stages: Annotated[int, Meta(ge=0, le=4)] = 0  # from 1, the stem is frozen too
    drop_path: Rate = 0.2  # Swin only


class DetrSettings(Settings, frozen=True, tag_field="kind", tag="deformable_detr"):
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    width: Width = 256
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


class TwoStageSettings(Settings, frozen=True):
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    train_proposals: tuple[Positive, Positive] = (12_000, 2000)  # before suppression on each level, and after
    test_proposals: tuple[Positive, Positive] = (6000, 1000)
    proposal_nms: Overlap = 0.7
    regions: Positive = 512  # sampled from each image's proposals and objects
    foreground_share: Overlap = 0.25  # of those, at most
    logit_scale: float = 50.0
    logit_bias: float = 0.0
    score_threshold: Rate = 0.05
    nms: Overlap = 0.5


class FasterRcnnSettings(TwoStageSettings, frozen=True, tag_field="kind", tag="faster_rcnn"):
    anchor_sizes: Annotated[tuple[Positive, ...], Meta(min_length=1)] = (32, 64, 128, 256, 512)
    anchor_samples: Positive = 256
    pool_size: Annotated[int, Meta(ge=2, multiple_of=2)] = 14


class FrozenClipSettings(TwoStageSettings, frozen=True, tag_field="kind", tag="frozen_clip"):
    train_proposals: tuple[Positive, Positive] = (150, 100)
    test_proposals: tuple[Positive, Positive] = (300, 100)
    regions: Positive = 48
    foreground_share: Overlap = 0.9
    logit_bias: float = -14.0  # CLIP's cosines lie around 0.2
    score_threshold: Rate = 0.005
    width: Width = 128
    head_width: Positive = 256
    # CLIP's share of a score, in a geometric mean with the trained classifier's.
    trained_share: Share = 0.3  # for queries that name a class that had boxes
    novel_share: Share = 0.7


class CenterNet2Settings(TwoStageSettings, frozen=True, tag_field="kind", tag="centernet2"):
    train_proposals: tuple[Positive, Positive] = (4000, 2000)
    test_proposals: tuple[Positive, Positive] = (1000, 256)
    proposal_nms: Overlap = 0.9
    score_threshold: Rate = 0.02
    width: Width = 256  # of the pyramid, the proposal head and the mask head
    convolutions: Positive = 4  # in each of those heads
    head_width: Positive = 1024
    stage_ious: Annotated[tuple[Overlap, ...], Meta(min_length=1)] = (0.6, 0.7, 0.8)
    masks: bool = True


class OwlSettings(Settings, frozen=True, tag_field="kind", tag="owl"):
    pretrained: str = "google/owlvit-base-patch32"  # an OWL-ViT or OWLv2: a repository or a folder
    tune: Literal["added", "class_head", "whole"] = "added"  # what learns besides the added heads
    # How an image becomes the square that the model takes. `trim` pads it, and skips the padding's patches.
    fit: Literal["stretch", "pad", "trim"] = "stretch"
    describe: bool = True  # learn the words of the shards' descriptions
    width: Width = 128  # of the added heads
    crops: Positive = 32  # boxes of each training image that get a second look
    score_floor: Rate = 0.05  # of the patch head, for a box to get one when detecting
    nms: Overlap = 0.6


class AugmentSettings(Settings, frozen=True):
    flip: Share = 0.5
    short_sides: Annotated[tuple[Side, ...], Meta(min_length=1)] = tuple(range(480, 801, 32))
    max_side: Side = 1333
    crop: Share = 0.5  # how often an image is cropped before it is resized
    zoom: Share = 0.0  # how often the view is instead a close-up of one object, likelier of a rare class
    jitter: tuple[Scale, Scale] | None = None  # instead: large-scale jitter within a square of max_side
    kept_views: Count = 0  # about how many different views the whole dataset has, so that caching pays


class DataSettings(Settings, frozen=True):
    repeat_threshold: Share = 0.0  # repeat images with a class that is in less than this share of images
    shuffle_megabytes: Positive = 128  # how much of the shards each stream shuffles at a time


class LabelSettings(Settings, frozen=True):
    captions: Count = 16
    prompts: Count = 4
    descriptions: Count = 0  # and, if there are any, the object's negatives count against it
    keep: Positive | None = None  # each object keeps only this many of those labels
    mean_prompt: bool = False  # instead: the mean embedding of CLIP's 80 templates
    ensemble_prompts: bool = False  # the unit mean of the seven templates is a class's only prompt
    require_captions: bool = False  # refuse shards without pseudo captions, rather than use prompts alone
    made_with: dict[str, str | float] = field(default_factory=dict)  # pipeline settings they must have

    def __post_init__(self) -> None:
        if not (self.captions or self.prompts or self.mean_prompt):
            raise ValueError("`captions` and `prompts` cannot both be 0")


class NegativeSettings(Settings, frozen=True):
    shared_images: Positive = 64  # images whose targets are negatives for one another
    sampled_classes: Count = 0  # further classes for each such group, by the root of their image count
    total_classes: Count = 0  # instead: as many as bring the group's classes to this number
    bank_size: Count = 200
    bank_turnover: Count = 10  # oldest entries replaced at each optimiser step
    ignore_same_class: bool = True  # an object's query is not pushed away from other labels of its class

    def __post_init__(self) -> None:
        if self.sampled_classes and self.total_classes:
            raise ValueError("set `sampled_classes` or `total_classes`, not both")


class GoatSettings(Settings, frozen=True):
    """Generalised objectness: a proposal's mean cosine with many texts, added to its logit."""

    weight: Weight = 0.0
    clusters: Positive = 128
    train_vectors: Literal["corpus", "classes"] = "corpus"  # its centroids, or the classes that have boxes
    test_vectors: Literal["same", "queries"] = "same"


class OccSettings(Settings, frozen=True):
    """The open-corpus classifier: a second loss, against classes mixed with their nearest concepts."""

    weight: Weight = 0.0
    neighbours: Count = 10
    threshold: Share = 0.9
    scale: Weight = 30.0


class AlignmentSettings(Settings, frozen=True):
    """Region-word and image-caption alignment, on images with captions and no boxes."""

    batch: Count = 0  # such images in an optimiser step
    shared_images: Positive = 8  # those whose words and captions are negatives for one another
    proposals: Positive = 32
    word_weight: Weight = 0.01
    caption_weight: Weight = 0.1
    augment: AugmentSettings = field(default_factory=AugmentSettings)


class NceSettings(Settings, frozen=True):
    """Negative cluster expanding: the corpus's centroids are further negatives for word-matched regions."""

    weight: Weight = 0.0  # times alignment.word_weight
    clusters: Positive = 1024


class OptimizerSettings(Settings, frozen=True):
    kind: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: Weight = 2e-4
    slow_lr_factor: Weight = 0.1  # for the backbone, and whatever else the detector names as slow
    weight_decay: Weight = 1e-4
    momentum: Rate = 0.9
    clip_norm: Scale | None = 0.1
    clip_value: Scale | None = None
    warmup_steps: Count = 0
    schedule: Literal["step", "cosine"] = "step"
    decay_steps: tuple[Count, ...] = (65_000,)  # `step` divides the rate by ten after each


class InferenceSettings(Settings, frozen=True):
    short_side: Side = 800
    max_side: Side = 1333
    detections: Positive = 300  # for each image
    ensemble: Literal["logits", "embeddings"] = "logits"  # `embeddings` rescales the prompts' mean to unit


class ExecutionSettings(Settings, frozen=True):
    """How the work is carried out. These may change when a run resumes."""

    micro_batch: Positive = 4  # the most images on a device at once
    workers: Count | None = None  # loader processes for each rank: 4 with a GPU, otherwise none
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: bool | None = None  # on with a GPU
    triton: bool = True  # Deformable DETR's sampling kernels, on a GPU
    log_every: Positive = 20
    checkpoint_every: Positive = 1000
    keep_checkpoints: Positive = 2
    evaluate_every: Count = 5000  # 0: after each quarter of the run
    cache_megabytes: Count = 4096  # for a frozen tower's features, on a CPU


class Recipe(Settings, frozen=True):
    text_encoder: str | None = None  # which one the shards must have; any, if null
    seed: Count = 0
    steps: Count = 80_000  # 0: as many as suit the dataset
    batch: Positive = 128  # images in an optimiser step, on any number of devices
    keep_best: bool = False  # the run's folder stands for the checkpoint that validated best
    model: DetrSettings | FasterRcnnSettings | CenterNet2Settings | FrozenClipSettings | OwlSettings = field(
        default_factory=DetrSettings
    )
    backbone_weights: str | None = None  # a local file, instead of the published weights
    require_init: bool = False  # refuse to start without --init
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    data: DataSettings = field(default_factory=DataSettings)
    labels: LabelSettings = field(default_factory=LabelSettings)
    negatives: NegativeSettings = field(default_factory=NegativeSettings)
    goat: GoatSettings = field(default_factory=GoatSettings)
    occ: OccSettings = field(default_factory=OccSettings)
    alignment: AlignmentSettings = field(default_factory=AlignmentSettings)
    nce: NceSettings = field(default_factory=NceSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    test: InferenceSettings = field(default_factory=InferenceSettings)
    run: ExecutionSettings = field(default_factory=ExecutionSettings)

    def __post_init__(self) -> None:
        if self.alignment.batch and not isinstance(self.model, TwoStageSettings):
            raise ValueError(
                "`alignment.batch` needs a two-stage model, which deformable_detr and owl are not"
            )
        if isinstance(self.model, OwlSettings) and (self.negatives.bank_size or self.backbone_weights):
            raise ValueError("owl takes no `backbone_weights`, and needs `negatives.bank_size: 0`")
        if self.nce.weight and not self.alignment.batch:
            raise ValueError("`nce.weight` acts on caption images, so it needs `alignment.batch`")

    def sized_for(self, images: int) -> "Recipe":
        """With the lengths that were left to the size of the dataset."""
        visits = max(VISITS_PER_ROOT * math.sqrt(images), LEAST_EPOCHS * images, LEAST_VISITS)
        steps = self.steps or VALIDATIONS * math.ceil(visits / self.batch / VALIDATIONS)
        evaluate_every = self.run.evaluate_every or math.ceil(steps / VALIDATIONS)
        return replace(self, steps=steps, run=replace(self.run, evaluate_every=evaluate_every))

    @property
    def training_micro_batch(self) -> int:
        """frozen_clip normalises over a whole picture, so it cannot be padded to the size of another."""
        return 1 if isinstance(self.model, FrozenClipSettings) else self.run.micro_batch

    @property
    def has_masks(self) -> bool:
        return isinstance(self.model, CenterNet2Settings) and self.model.masks


def resolve_recipe(values: dict[str, Any], overrides: Iterable[str] | None, source: str) -> Recipe:
    """A model with no `kind` is Deformable DETR."""
    return resolve(Recipe, merge({"model": {"kind": "deformable_detr"}}, values), overrides, source)


def load_recipe(name: str, overrides: Iterable[str] | None = None) -> Recipe:
    """A bundled recipe or a YAML file, with `key=value` overrides."""
    return resolve_recipe(read_yaml(find_yaml(name, "recipes"), "recipes"), overrides, f"recipe {name}")
