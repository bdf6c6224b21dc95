"""Pretrained backbones: pixels in, feature maps at strides 8, 16 and 32 out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from ovd_corpus.clip_files import clip_folder
from ovd_manifests.errors import UserError
from ovd_manifests.hub import model_folder
from ovd_trainer.data.batches import Images
from ovd_trainer.models.parts.swin import Block, Swin, rename_weights
from ovd_trainer.models.parts.weight_files import check_fit, read_backbone_file
from ovd_trainer.recipe import BackboneSettings

WEIGHTS = "model.safetensors"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
SWINS = {  # repository, width and blocks in each stage
    "swin-t": ("microsoft/swin-tiny-patch4-window7-224", 96, (2, 2, 6, 2)),
    "swin-b": ("microsoft/swin-base-patch4-window7-224", 128, (2, 2, 18, 2)),
    "swin-l": ("microsoft/swin-large-patch4-window7-224", 192, (2, 2, 18, 2)),
}
CLIPS = {"clip-rn50": ("RN50", (3, 4, 6, 3), 64, 1024)}  # text encoder, blocks, stem width and text width
STAGES = ("layer1", "layer2", "layer3", "layer4")


class Backbone(nn.Module, ABC):
    channels: Sequence[int]  # of each feature map
    revision: str | None = None  # of the published weights; the latest, if none
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        body: nn.Module,
        repository: str,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        super().__init__()
        self.body = body
        self.repository = repository
        self.register_buffer("mean", 255 * torch.tensor(mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std), persistent=False)

    def forward(self, images: Images) -> list[Tensor]:
        return self.body(self.normalise(images))

    def normalise(self, images: Images) -> Tensor:
        """float32 [images, 3, height, width], stored channels last, and zero in the padding."""
        inside = inside_mask(images.sizes, *images.pixels.shape[1:3])
        return ((images.pixels - self.mean) / self.std * inside[..., None]).permute(0, 3, 1, 2)

    def fetch(self) -> Path:
        """The folder with the published weights, which are downloaded unless they are cached."""
        return model_folder(
            self.repository, [WEIGHTS], lambda folder: (folder / WEIGHTS).is_file(), self.revision
        )

    def published(self) -> dict[str, Tensor]:
        return load_file(self.fetch() / WEIGHTS)

    def load_pretrained(self, file: str | None = None) -> None:
        """Take the published weights, or a file's. All of them but a classifier's must fit."""
        weights = self.rename(read_backbone_file(file) if file else self.published())
        check_fit(weights, self.body.state_dict(), f"backbone_weights {file}" if file else self.repository)
        self.body.load_state_dict(weights)

    @abstractmethod
    def rename(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Weights in the published layout, as the body names them, less those that it has no use for."""

    def compilable_layers(self) -> list[nn.Module]:
        return []


class SwinBackbone(Backbone):
    body: Swin

    def __init__(self, settings: BackboneSettings) -> None:
        repository, width, depths = SWINS[settings.name]
        super().__init__(Swin(width, depths, settings.drop_path), repository)
        self.channels = [2 * width, 4 * width, 8 * width]
        if settings.frozen_stages:
            for part in (self.body.patches, self.body.patch_norm, self.body.stages[: settings.frozen_stages]):
                part.requires_grad_(False)

    def rename(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.body.output_norms.state_dict(prefix="output_norms.") | rename_weights(weights)

    def compilable_layers(self) -> list[nn.Module]:
        return [module for module in self.body.modules() if isinstance(module, Block)]


class ResNetBackbone(Backbone):
    """Batch normalisation stays frozen, so an image's features do not depend on its micro-batch."""

    body: Any

    def before_last_stage(self, images: Images) -> Tensor:
        """The map at stride 16 alone."""
        features = self.normalise(images)
        for _, part in takewhile(lambda child: child[0] != STAGES[-1], self.body.named_children()):
            features = part(features)
        return features

    def rename(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: value for key, value in weights.items() if not re.search(r"^(fc|head)\.|_tracked$", key)}

    def _freeze(self, stages: int) -> None:
        for name, part in self.body.named_children():
            if stages and name not in STAGES[stages:]:
                part.requires_grad_(False)


class TimmBackbone(ResNetBackbone):
    def __init__(self, settings: BackboneSettings) -> None:
        import timm

        if "resne" not in settings.name or not timm.is_model(settings.name):
            raise UserError(
                f"unknown model.backbone.name '{settings.name}': "
                f"use {', '.join(SWINS | CLIPS)} or one of timm's ResNets, such as resnet50.a1_in1k"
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
        if not all(hasattr(body, stage) for stage in STAGES):
            raise UserError(
                f"cannot use model.backbone.name '{settings.name}': its stages are not a classic ResNet's"
            )
        mean, std = (body.pretrained_cfg[key] for key in ("mean", "std"))
        super().__init__(body.to(memory_format=torch.channels_last), f"timm/{settings.name}", mean, std)
        self.channels = body.feature_info.channels()
        self._freeze(settings.frozen_stages)


class ClipBackbone(ResNetBackbone):
    """CLIP's image tower. Its attention pool is frozen unless a detector says otherwise."""

    def __init__(self, settings: BackboneSettings) -> None:
        from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
        from open_clip.modified_resnet import ModifiedResNet

        encoder, blocks, width, self.text_width = CLIPS[settings.name]
        body = ModifiedResNet(blocks, self.text_width, heads=width // 2, width=width)
        for name, module in list(body.named_modules()):
            if isinstance(module, nn.BatchNorm2d):
                body.set_submodule(name, FrozenBatchNorm2d(module.num_features))
        super().__init__(
            body.to(memory_format=torch.channels_last), encoder, OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
        )
        self.channels = [8 * width, 16 * width, 32 * width]
        self._freeze(settings.frozen_stages)
        body.attnpool.requires_grad_(False)

    def forward(self, images: Images) -> list[Tensor]:
        maps = [self.body.layer2(self.body.layer1(self.body.stem(self.normalise(images))))]
        for stage in (self.body.layer3, self.body.layer4):
            maps.append(stage(maps[-1]))
        return maps

    def fetch(self) -> Path:
        return clip_folder(self.repository, self.revision)

    def published(self) -> dict[str, Tensor]:
        from ovd_corpus.image_encoder import load_image_tower

        return load_image_tower(self.repository, self.revision).state_dict()


def build_backbone(settings: BackboneSettings) -> Backbone:
    if settings.name in SWINS:
        return SwinBackbone(settings)
    return ClipBackbone(settings) if settings.name in CLIPS else TimmBackbone(settings)


def inside_mask(sizes: Tensor, height: int, width: int) -> Tensor:
    """bool [images, height, width]: whether a cell lies within each image's own (width, height)."""
    columns = torch.arange(width, device=sizes.device) < sizes[:, :1]
    rows = torch.arange(height, device=sizes.device) < sizes[:, 1:]
    return rows[:, :, None] & columns[:, None, :]
