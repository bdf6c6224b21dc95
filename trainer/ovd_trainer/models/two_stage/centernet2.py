"""CenterNet2: heatmap proposals on a feature pyramid, a cascade of box heads, and a mask head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork, box_area
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from ovd_manifests.errors import UserError
from ovd_trainer.data.batches import Batch, Images
from ovd_trainer.models.backbones import STAGES, ClipBackbone, build_backbone
from ovd_trainer.models.base import Detections
from ovd_trainer.models.open_corpus import build_goat
from ovd_trainer.models.two_stage.boxes import pool, with_image_numbers
from ovd_trainer.models.two_stage.heatmap import HeatmapProposer, count_targets
from ovd_trainer.models.two_stage.masks import POOL_SIDE, mask_head, reframe
from ovd_trainer.models.two_stage.model import Maps, TwoStageDetector
from ovd_trainer.models.two_stage.regions import Matched, Predictor
from ovd_trainer.models.two_stage.resnet import attention_pool, fold_norms
from ovd_trainer.models.two_stage.zero_shot import ZeroShot
from ovd_trainer.recipe import CenterNet2Settings, GoatSettings

BOX_SIDE = 7
POOLED_LEVELS = (3, 4, 5)  # a level's stride is 2 to its power


class CenterNet2(TwoStageDetector):
    settings: CenterNet2Settings

    def __init__(self, settings: CenterNet2Settings, text_width: int, goat: GoatSettings) -> None:
        super().__init__()
        self.settings, self.stage_ious, width = settings, settings.stage_ious, settings.width
        self.backbone = build_backbone(settings.backbone)
        fold_norms(self.backbone)
        self.pyramid = FeaturePyramidNetwork(list(self.backbone.channels), width, LastLevelP6P7(width, width))
        self.proposer = HeatmapProposer(settings, build_goat(goat, width, text_width))
        self.stages = nn.ModuleList(_box_head(settings, text_width) for _ in self.stage_ious)
        self.mask_head = mask_head(width, settings.convolutions) if settings.masks else None
        self.zero_shot = ZeroShot(settings.zero_shot, text_width) if settings.zero_shot else None
        if settings.zero_shot:
            is_clip = isinstance(self.backbone, ClipBackbone) and self.backbone.text_width == text_width
            if not is_clip or settings.backbone.frozen_stages < len(STAGES):
                raise UserError(
                    "model.zero_shot needs the text encoder's own image tower, frozen: RN50 shards, "
                    "and model.backbone={name: clip-rn50, frozen_stages: 4}"
                )

    def features(self, images: Images) -> Maps:
        """The pyramid's five levels, then the backbone's last map."""
        maps = self.backbone(images)
        return [*self.pyramid({str(level): each for level, each in enumerate(maps)}).values(), maps[-1]]

    def count(self, batch: Batch) -> Tensor:
        return count_targets(batch)

    def describe(self, maps: Maps, regions: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        pooled = pool_pyramid(maps, regions, BOX_SIDE)
        if pooled.requires_grad:
            pooled.register_hook(lambda gradient: gradient / len(self.stages))
        embeddings, deltas = self.stages[stage](pooled)
        if self.zero_shot is not None:  # the head learns a correction to CLIP's embedding, on its own scale
            embeddings = embeddings + embeddings.shape[1] ** 0.5 * self._clip_embeddings(maps, regions)
        return embeddings, deltas

    def rescore(
        self, probabilities: Tensor, objectness: Tensor, maps: Maps, regions: Tensor, texts: Tensor
    ) -> Tensor:
        if self.zero_shot is not None:
            probabilities = self.zero_shot(probabilities, self._clip_embeddings(maps, regions), texts)
        return (probabilities * objectness[:, None]).sqrt()

    def mask_losses(self, maps: Maps, matched: Matched, batch: Batch, step_images: int) -> dict[str, Tensor]:
        """The mean over each image's foreground regions, then over the step's images."""
        if self.mask_head is None:
            return {}
        assert batch.masks is not None and batch.has_mask is not None
        rows = (matched.foreground & batch.has_mask[matched.images, matched.objects]).nonzero()[:, 0]
        boxes, images, objects, _ = (column[rows] for column in matched)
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

    def _clip_embeddings(self, maps: Maps, regions: Tensor) -> Tensor:
        pooled = pool(maps[-1], regions, 2 ** POOLED_LEVELS[-1], BOX_SIDE)
        return F.normalize(attention_pool(self.backbone.body.attnpool, pooled).float(), dim=-1)


def pool_pyramid(maps: Maps, regions: Tensor, side: int) -> Tensor:
    """Each region from the level that suits its size: the fourth for 224 pixels."""
    levels = (
        (4 + (box_area(regions[:, 1:]).sqrt() / 224).log2())
        .floor()
        .clamp(POOLED_LEVELS[0], POOLED_LEVELS[-1])
    )
    rows = [(levels == level).nonzero()[:, 0] for level in POOLED_LEVELS]
    pooled = [
        pool(each, regions[own], 2**level, side)
        for each, own, level in zip(maps, rows, POOLED_LEVELS, strict=False)
    ]
    return torch.cat(pooled).index_select(0, torch.cat(rows).argsort())


def _box_head(settings: CenterNet2Settings, text_width: int) -> nn.Sequential:
    head, width = nn.Sequential(nn.Flatten()), settings.head_width
    for layer in (nn.Linear(settings.width * BOX_SIDE**2, width), nn.Linear(width, width)):
        nn.init.kaiming_uniform_(layer.weight, a=1)
        head.extend([layer, nn.ReLU(inplace=True)])
    return head.append(Predictor(width, text_width))
