"""What the loop, the evaluator and `detect` ask of a detector."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ovd_corpus.compiling import Compiler
from ovd_corpus.fast_paths import FastPaths
from ovd_corpus.hardware import fastest_dtype
from ovd_manifests.manifest import ModelRef
from ovd_trainer.data.batches import Batch, Images
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.text import TextSide
from ovd_trainer.recipe import ExecutionSettings


class Detections(NamedTuple):
    """One image's, best first."""

    boxes: Tensor  # float32 [n, 4]: corners, in pixels of the image that the model was given
    scores: Tensor  # [n], from 0 to 1
    queries: Tensor  # int64 [n]: which text each one answers
    masks: Tensor | None = None  # [n, side, side]: probabilities within each box


class Proposals(NamedTuple):
    """One image's, best first."""

    boxes: Tensor  # as for `Detections`
    scores: Tensor  # objectness, from 0 to 1


class DetectionModel(nn.Module, ABC):
    backbone: Any  # a `parts.backbones.Backbone`, unless the detector is pretrained as a whole
    text: TextSide
    # The lowest scores that `detect` reports, where validation has chosen none.
    trained_threshold = 0.3
    free_text_threshold = 0.3
    has_onnx = False  # whether torch can export `detect_one`
    wants_triton = True  # `run.triton`

    def __init__(self) -> None:
        super().__init__()
        self.fast_paths = FastPaths(aloud=True)

    @abstractmethod
    def forward(self, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]:
        """Named, weighted losses: this micro-batch's share, so that the step's micro-batches simply add up.

        Every parameter that trains must take part, even when no image has a box.
        """

    @abstractmethod
    def detect(self, images: Images, texts: Tensor, limit: int, masks: bool = False) -> list[Detections]:
        """At most `limit` detections in each image, for what `text.queries` gives.

        They have masks if those are asked for and the detector makes any.
        """

    def detect_one(self, picture: Tensor, images: Images, texts: Tensor, limit: int) -> Detections:
        """`detect` for a batch of one, with no step that depends on a tensor's values.

        `picture` is `images.pixels` without its padding.
        """
        return self.detect(images, texts, limit)[0]

    @abstractmethod
    def propose(self, images: Images, texts: Tensor) -> list[Proposals]:
        """The class-agnostic boxes that `detect` starts from."""

    def load_pretrained(self, file: str | None, text_encoder: ModelRef) -> None:
        """Start a new run from the published weights, or from the recipe's `backbone_weights`."""
        self.backbone.load_pretrained(file)

    def stored_weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds."""
        return self.state_dict()

    def continue_from(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """An earlier run's weights, with those that a new run may add to them."""
        return {name: new for name, new in self.stored_weights().items() if "goat." in name} | weights

    def keep_features(self) -> None:
        """From now on the same images will be seen again and again."""

    def cached_view_bytes(self) -> int:
        """What `keep_features` has kept of each view so far, on average; 0 if it keeps nothing."""
        return 0

    def count(self, batch: Batch) -> Tensor | None:
        """What losses are divided by, beyond objects and images. `Vocabulary.step_counts` is its total."""
        return None

    def is_slow(self, parameter_name: str) -> bool:
        """Whether a parameter trains at `optimizer.slow_lr_factor` times the rate."""
        return parameter_name.startswith("backbone.")

    def compile_layers(self, compiler: Compiler) -> None:
        """The parts that need no new compilation for each image size."""
        compiler.layers(self.backbone.compilable_layers())

    def how_it_ran(self) -> dict[str, str]:
        return self.fast_paths.ran()


def text_similarity(features: Tensor, texts: Tensor) -> Tensor:
    """Features [..., width], scaled to unit length, times texts [n, width]. Always in float32."""
    with full_precision(features):
        return F.normalize(features.float(), dim=-1) @ texts.float().T


def mixed_precision(device: torch.device, settings: ExecutionSettings) -> torch.autocast:
    dtype = fastest_dtype(device, settings.precision)
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def full_precision(like: Tensor) -> torch.autocast:
    """Turn autocast off: bfloat16 would move a box in steps of five pixels."""
    return torch.autocast(like.device.type, enabled=False)
