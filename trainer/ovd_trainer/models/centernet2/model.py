"""CenterNet2: heatmap proposals on a feature pyramid, a cascade of box heads, and a mask head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from ovd_trainer.data.batches import Batch, Images
from ovd_trainer.models.base import Detections, Proposals
from ovd_trainer.models.centernet2.heatmap import HeatmapProposer, count_targets
from ovd_trainer.models.centernet2.masks import POOL_SIDE, mask_head, reframe
from ovd_trainer.models.parts.backbones import build_backbone
from ovd_trainer.models.parts.boxes import pool_pyramid, with_image_numbers
from ovd_trainer.models.parts.open_corpus import build_goat
from ovd_trainer.models.parts.regions import Matched, Predictor
from ovd_trainer.models.parts.resnet import fold_norms
from ovd_trainer.models.parts.two_stage import Maps, TwoStageDetector
from ovd_trainer.recipe import CenterNet2Settings, GoatSettings

BOX_SIDE = 7


class CenterNet2(TwoStageDetector):
    settings: CenterNet2Settings

    def __init__(self, settings: CenterNet2Settings, text_width: int, goat: GoatSettings) -> None:
        super().__init__()
        self.settings = settings
        self.stage_ious = settings.stage_ious
        width = settings.width
        self.backbone = build_backbone(settings.backbone)
        fold_norms(self.backbone)
        self.pyramid = FeaturePyramidNetwork(list(self.backbone.channels), width, LastLevelP6P7(width, width))
        self.proposer = HeatmapProposer(settings, build_goat(goat, width, text_width))
        self.stages = nn.ModuleList(_box_head(settings, text_width) for _ in self.stage_ious)
        self.mask_head = mask_head(width, settings.convolutions) if settings.masks else None

    def features(self, images: Images) -> Maps:
        return list(
            self.pyramid({str(level): each for level, each in enumerate(self.backbone(images))}).values()
        )

    def count(self, batch: Batch) -> Tensor:
        return count_targets(batch)

    def embed_regions(self, maps: Maps, regions: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        pooled = pool_pyramid(maps, regions, BOX_SIDE)
        if pooled.requires_grad:
            pooled.register_hook(lambda gradient: gradient / len(self.stages))
        return self.stages[stage](pooled)

    def classify(
        self, maps: Maps, proposals: list[Proposals], sizes: Tensor, texts: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        regions, probabilities = super().classify(maps, proposals, sizes, texts)
        return regions, (probabilities * torch.cat([each.scores for each in proposals])[:, None]).sqrt()

    def mask_losses(self, maps: Maps, matched: Matched, batch: Batch, step_images: int) -> dict[str, Tensor]:
        """The mean over each image's foreground regions, then over the step's images."""
        if self.mask_head is None:
            return {}
        assert batch.masks is not None and batch.has_mask is not None
        rows = (matched.foreground & batch.has_mask[matched.images, matched.objects]).nonzero()[:, 0]
        boxes, images, objects, *_ = (column[rows] for column in matched)
        logits = self._mask_logits(maps, torch.cat([images[:, None], boxes], dim=1))
        wanted = reframe(
            batch.masks[images, objects] / 255,
            batch.boxes[images, objects],
            boxes,
            2 * POOL_SIDE,
            2 * POOL_SIDE,
        )
        each = F.binary_cross_entropy_with_logits(logits, (wanted >= 0.5).float(), reduction="none").mean(
            dim=(1, 2)
        )
        return {"mask": (each / images.bincount()[images]).sum() / step_images}

    def add_masks(self, maps: Maps, detections: list[Detections]) -> list[Detections]:
        if self.mask_head is None:
            return detections
        masks = self._mask_logits(maps, with_image_numbers([each.boxes for each in detections])).sigmoid()
        by_image = masks.split([len(each.boxes) for each in detections])
        return [each._replace(masks=own) for each, own in zip(detections, by_image, strict=True)]

    def _mask_logits(self, maps: Maps, regions: Tensor) -> Tensor:
        assert self.mask_head is not None
        pooled = pool_pyramid(maps, regions, POOL_SIDE).contiguous(memory_format=torch.channels_last)
        return self.mask_head(pooled)[:, 0].float()


def _box_head(settings: CenterNet2Settings, text_width: int) -> nn.Sequential:
    head = nn.Sequential(nn.Flatten())
    width = settings.head_width
    for layer in (nn.Linear(settings.width * BOX_SIDE**2, width), nn.Linear(width, width)):
        nn.init.kaiming_uniform_(layer.weight, a=1)
        head.extend([layer, nn.ReLU(inplace=True)])
    return head.append(Predictor(width, text_width))
