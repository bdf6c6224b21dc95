"""Faster R-CNN C4: a ResNet's first three stages see the image, and its last one each region."""

import torch
from torch import Tensor, nn

from ovd_corpus.compiling import Compiler
from ovd_manifests.errors import UserError
from ovd_trainer.data.batches import Images
from ovd_trainer.models.faster_rcnn.anchors import STRIDE, AnchorProposer
from ovd_trainer.models.parts.backbones import STAGES, ClipBackbone, ResNetBackbone, build_backbone
from ovd_trainer.models.parts.boxes import pool
from ovd_trainer.models.parts.open_corpus import build_goat
from ovd_trainer.models.parts.regions import Predictor
from ovd_trainer.models.parts.resnet import attention_pool, fold_norms
from ovd_trainer.models.parts.two_stage import Maps, TwoStageDetector
from ovd_trainer.recipe import FasterRcnnSettings, GoatSettings

REGIONS_AT_ONCE = {"cpu": 128, "mps": 512, "cuda": 2048}  # bounds the memory that detection takes


class FasterRcnn(TwoStageDetector):
    settings: FasterRcnnSettings
    backbone: ResNetBackbone
    stage_ious = (0.5,)

    def __init__(self, settings: FasterRcnnSettings, text_width: int, goat: GoatSettings) -> None:
        super().__init__()
        backbone = build_backbone(settings.backbone)
        if not isinstance(backbone, ResNetBackbone):
            raise UserError(
                f"faster_rcnn needs a ResNet as model.backbone.name, not {settings.backbone.name}"
            )
        fold_norms(backbone)
        self.settings = settings
        self.backbone = backbone
        _, width, head_width = backbone.channels
        self.proposer = AnchorProposer(settings, width, build_goat(goat, width, text_width))
        self.is_clip = isinstance(backbone, ClipBackbone)
        self.predictor = Predictor(backbone.body.output_dim if self.is_clip else head_width, text_width)
        if self.is_clip:  # its embeddings start as CLIP's own
            nn.init.eye_(self.predictor.text.weight)
            nn.init.zeros_(self.predictor.text.bias)
            backbone.body.attnpool.requires_grad_(settings.backbone.frozen_stages < len(STAGES))
            backbone.body.attnpool.k_proj.bias.requires_grad_(False)  # it has no effect

    def features(self, images: Images) -> Maps:
        return [self.backbone.before_last_stage(images)]

    def embed_regions(self, maps: Maps, regions: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        body = self.backbone.body
        features = maps[0].float().contiguous()
        parts = []
        for some in regions.split(REGIONS_AT_ONCE[regions.device.type]):
            pooled = pool(features, some, STRIDE, self.settings.pool_size)
            grids = body.layer4(pooled.contiguous(memory_format=torch.channels_last))
            parts.append(attention_pool(body.attnpool, grids) if self.is_clip else grids.mean(dim=(2, 3)))
        return self.predictor(torch.cat(parts))

    def is_slow(self, parameter_name: str) -> bool:
        """ImageNet's last stage is the region head, and learns at the full rate. CLIP's has more to lose."""
        in_head = parameter_name.startswith("backbone.body.layer4.") and not self.is_clip
        return super().is_slow(parameter_name) and not in_head

    def compile_layers(self, compiler: Compiler) -> None:
        compiler.layers([self.backbone.body.layer4])
