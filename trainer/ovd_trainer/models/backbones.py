"""Pretrained backbones: pixels in, feature maps at strides 8, 16 and 32 out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from ovd_manifests.errors import UserError
from ovd_manifests.hub import model_folder
from ovd_trainer.data.batches import Images
from ovd_trainer.models.swin import Swin, rename_weights
from ovd_trainer.recipe import BackboneSettings

WEIGHTS = "model.safetensors"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SWINS = {  # repository, width and blocks in each stage
    "swin-t": ("microsoft/swin-tiny-patch4-window7-224", 96, (2, 2, 6, 2)),
    "swin-b": ("microsoft/swin-base-patch4-window7-224", 128, (2, 2, 18, 2)),
    "swin-l": ("microsoft/swin-large-patch4-window7-224", 192, (2, 2, 18, 2)),
}


class Backbone(nn.Module, ABC):
    channels: Sequence[int]  # of each feature map
    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, repository: str) -> None:
        super().__init__()
        self.body, self.repository = body, repository
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_STD), persistent=False)

    def forward(self, images: Images) -> list[Tensor]:
        return self.body(self.normalise(images))

    def normalise(self, images: Images) -> Tensor:
        """float32 [images, 3, height, width], stored channels last, and zero in the padding."""
        inside = inside_mask(images.sizes, *images.pixels.shape[1:3])
        return ((images.pixels - self.mean) / self.std * inside[..., None]).permute(0, 3, 1, 2)

    def fetch(self) -> Path:
        """The folder with the published weights, which are downloaded unless they are cached."""
        return model_folder(self.repository, [WEIGHTS], lambda folder: (folder / WEIGHTS).is_file())

    def load_pretrained(self) -> None:
        self.load_weights(load_file(self.fetch() / WEIGHTS))

    @abstractmethod
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take the published weights, all of which but the classifier's must fit."""

    def compile_layers(self) -> None:
        pass


class SwinBackbone(Backbone):
    body: Swin

    def __init__(self, settings: BackboneSettings) -> None:
        repository, width, depths = SWINS[settings.name]
        super().__init__(Swin(width, depths, settings.drop_path), repository)
        self.channels = [2 * width, 4 * width, 8 * width]
        if settings.frozen_stages:
            for part in (self.body.patches, self.body.patch_norm, self.body.stages[: settings.frozen_stages]):
                part.requires_grad_(False)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        new_norms = self.body.output_norms.state_dict(prefix="output_norms.")
        self.body.load_state_dict(new_norms | rename_weights(weights))

    def compile_layers(self) -> None:
        self.body.compile_blocks()


class ResNetBackbone(Backbone):
    """Batch normalisation stays frozen, so an image's features do not depend on its micro-batch."""

    def __init__(self, settings: BackboneSettings) -> None:
        import timm

        if "resne" not in settings.name or not timm.is_model(settings.name):
            raise UserError(
                f"unknown model.backbone.name '{settings.name}': "
                f"use {', '.join(SWINS)} or one of timm's ResNets, such as resnet50.a1_in1k"
            )
        try:
            body = timm.create_model(
                settings.name,
                features_only=True,
                out_indices=(2, 3, 4),
                norm_layer=lambda channels, **_: FrozenBatchNorm2d(channels),
                zero_init_last=False,
            )
        except (RuntimeError, TypeError) as error:
            raise UserError(f"cannot use model.backbone.name '{settings.name}': {error}") from None
        super().__init__(body.to(memory_format=torch.channels_last), f"timm/{settings.name}")
        self.channels = body.feature_info.channels()
        if settings.frozen_stages:
            for name in ("conv1", "layer1", "layer2", "layer3", "layer4")[: settings.frozen_stages + 1]:
                body[name].requires_grad_(False)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        self.body.load_state_dict({key: value for key, value in weights.items() if not key.startswith("fc.")})


def build_backbone(settings: BackboneSettings) -> Backbone:
    return SwinBackbone(settings) if settings.name in SWINS else ResNetBackbone(settings)


def inside_mask(sizes: Tensor, height: int, width: int) -> Tensor:
    """bool [images, height, width]: whether a cell lies within each image's own (width, height)."""
    columns = torch.arange(width, device=sizes.device) < sizes[:, :1]
    rows = torch.arange(height, device=sizes.device) < sizes[:, 1:]
    return rows[:, :, None] & columns[:, None, :]
