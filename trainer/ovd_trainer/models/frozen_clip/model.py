"""A detector for few images. CLIP stays frozen and names the regions; small heads learn where they are."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_area, generalized_box_iou_loss

from ovd_corpus.clip_files import clip_reference, same_encoder
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_trainer.data.batches import Batch, Images
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import Detections, Proposals, full_precision
from ovd_trainer.models.frozen_clip import tuning
from ovd_trainer.models.frozen_clip.overlap import OverlapProposer, block, normed_convolution
from ovd_trainer.models.frozen_clip.zero_shot import CLIP_STRIDE, ZeroShot
from ovd_trainer.models.parts.backbones import STAGES, ClipBackbone, build_backbone
from ovd_trainer.models.parts.boxes import (
    around,
    centres_and_sizes,
    clip,
    decode,
    pool,
    pool_pyramid,
    split_and_clip,
    with_image_numbers,
)
from ovd_trainer.models.parts.open_corpus import build_goat
from ovd_trainer.models.parts.proposer import small_weights
from ovd_trainer.models.parts.regions import class_loss, match_regions, sample_regions
from ovd_trainer.models.parts.resnet import attention_pool, fold_norms
from ovd_trainer.models.parts.two_stage import Maps, TwoStageDetector
from ovd_trainer.recipe import FrozenClipSettings, GoatSettings


class FrozenClip(TwoStageDetector):
    settings: FrozenClipSettings
    backbone: ClipBackbone
    stage_ious = (tuning.CLASS_IOU,)

    def __init__(self, settings: FrozenClipSettings, text_width: int, goat: GoatSettings) -> None:
        super().__init__()
        backbone = build_backbone(settings.backbone)
        width = settings.width
        hidden = settings.head_width
        is_frozen = settings.backbone.frozen_stages == len(STAGES)
        if not (isinstance(backbone, ClipBackbone) and backbone.text_width == text_width and is_frozen):
            raise UserError(
                "frozen_clip needs the text encoder's own image tower, frozen: RN50 shards, "
                "and model.backbone={name: clip-rn50, frozen_stages: 4}"
            )
        fold_norms(backbone)
        self.settings = settings
        self.backbone = backbone
        self.laterals = nn.ModuleList(normed_convolution(each, width, 1) for each in backbone.channels)
        self.merges = nn.ModuleList(block(width) for _ in self.laterals)
        self.coarsest = block(width, 2)
        self.proposer = OverlapProposer(width, build_goat(goat, width, text_width))
        self.box_head = nn.Sequential(
            block(width), block(width), nn.Flatten(), nn.Linear(width * tuning.BOX_SIDE**2, hidden), nn.ReLU()
        )
        self.box_outputs = nn.Linear(hidden, 5)  # the logit of the moved box's overlap, and its deltas
        self.adapter = nn.Sequential(
            nn.LayerNorm(text_width), nn.Linear(text_width, hidden), nn.GELU(), nn.Linear(hidden, text_width)
        )
        small_weights(self.box_outputs, tuning.BOX_OUTPUT_STD)
        small_weights(self.adapter[-1], tuning.ADAPTER_STD)
        self.zero_shot = ZeroShot(settings, text_width)
        self.to(memory_format=torch.channels_last)

    def load_pretrained(self, file: str | None, text_encoder: ModelRef) -> None:
        """Another CLIP's texts may have the right width, but mean nothing to this image tower."""
        own = self.backbone.repository
        if file is None and not same_encoder(clip_reference(own), text_encoder):
            raise UserError(
                f"frozen_clip names regions with {own}'s image tower, but the shards were embedded with "
                f"{text_encoder.name} ({text_encoder.revision[:8]}): build them with "
                f"--set text_encoder={own}, or give their encoder's own weights as backbone_weights"
            )
        super().load_pretrained(file, text_encoder)

    def features(self, images: Images) -> Maps:
        """The pyramid's four levels, then CLIP's last map."""
        maps = self.backbone(images)
        levels = [self.merges[-1](self.laterals[-1](maps[-1]))]
        for level in (1, 0):
            from_above = F.interpolate(levels[0], scale_factor=2)
            levels.insert(0, self.merges[level](self.laterals[level](maps[level]) + from_above))
        return [*levels, self.coarsest(levels[-1]), maps[-1]]

    def forward(self, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]:
        settings = self.settings
        sizes = batch.images.sizes
        maps = self.features(batch.images)
        dense = self.proposer(maps)
        total = settings.regions * vocabulary.step_images
        proposals = self.proposer.select(dense, sizes, settings.train_proposals, settings.proposal_nms)
        regions = sample_regions(self._with_jittered(proposals, batch), batch, settings, tuning.TOUCHING_IOU)
        logits, moved = self._refine(maps, regions)
        near = match_regions(regions, batch.boxes, tuning.NEAR_IOU)
        wanted = batch.boxes[near.images, near.objects]
        misplaced = generalized_box_iou_loss(moved[near.foreground], wanted[near.foreground], "sum")

        overlaps = match_regions(
            split_and_clip(moved.detach(), regions, sizes), batch.boxes, tuning.NEAR_IOU
        ).overlaps
        quality = (tuning.QUALITY_SLOPE * overlaps - tuning.QUALITY_OFFSET).clamp(0, 1)
        misjudged = F.binary_cross_entropy_with_logits(logits, quality, reduction="sum")

        # The classifier sees what a test would show it, so that it learns how rare a whole object is.
        with torch.no_grad():
            best = [each.boxes[: settings.regions] for each in proposals]
            best = split_and_clip(self._refine(maps, best)[1], best, sizes)
        embeddings, _ = self.embed_regions(maps, with_image_numbers(best), 0)
        matched = match_regions(best, batch.boxes, self.stage_ious[0])
        return self.proposer.losses(dense, batch, vocabulary) | {
            "class": class_loss(embeddings, matched, vocabulary, self.logits) / total,
            "giou": tuning.BOX_WEIGHT * misplaced / total,
            "overlap": misjudged / total,
        }

    def _with_jittered(self, proposals: list[Proposals], batch: Batch) -> list[Proposals]:
        more = []
        for each, truth, count, size in zip(
            proposals, batch.boxes, batch.counts, batch.images.sizes, strict=True
        ):
            copies = math.ceil(self.settings.regions / (tuning.REGIONS_PER_JITTERED * max(1, count)))
            objects = truth[:count].repeat(copies, 1)
            jittered = clip(
                decode(tuning.JITTER * torch.randn_like(objects), objects, tuning.DELTA_WEIGHTS), size
            )
            more.append(each._replace(boxes=torch.cat([each.boxes, jittered])))
        return more

    def embed_regions(self, maps: Maps, regions: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        """CLIP's embeddings with a learnt correction. The regions have been refined already."""
        return self._adapt(self._embed(maps, regions)), torch.zeros_like(regions[:, 1:])

    def classify(
        self, maps: Maps, proposals: list[Proposals], sizes: Tensor, texts: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        regions = [each.boxes for each in proposals]
        objectness = torch.cat([each.scores for each in proposals])
        table = with_image_numbers(regions)
        pooling = self.backbone.body.attnpool
        embeddings = self._embed(maps, table)
        learnt = self.logits(self._adapt(embeddings), texts).sigmoid()
        cells = pooling.c_proj(pooling.v_proj(maps[-1].permute(0, 2, 3, 1)))  # as if each were attended alone
        probabilities = self.zero_shot(learnt, embeddings, cells, table, sizes, texts)
        # Objectness is a product of two scores, so this is the geometric mean of three.
        return regions, (probabilities * objectness[:, None]) ** (1 / 3)

    def _suppress(self, boxes: Tensor, scores: Tensor, limit: int) -> Detections:
        """CLIP likes a part of an object, or its surroundings, as much as the object. These score less."""
        boxes, scores, queries, _ = super()._suppress(boxes, scores, limit)
        sides = boxes[:, None, 2:].minimum(boxes[:, 2:]) - boxes[:, None, :2].maximum(boxes[:, :2])
        nested = sides.clamp(min=0).prod(dim=-1) > tuning.NESTED_SHARE * box_area(boxes)[:, None].minimum(
            box_area(boxes)
        )
        is_echo = (nested & (queries[:, None] == queries)).tril(-1).any(dim=1)
        scores, order = torch.where(is_echo, tuning.NESTED_FACTOR * scores, scores).sort(descending=True)
        return Detections(boxes[order], scores, queries[order])

    @torch.no_grad()
    def _propose(
        self, maps: Maps, images: Images, limits: tuple[int, int], queries: Tensor | None = None
    ) -> list[Proposals]:
        first = super()._propose(maps, images, limits, queries)
        regions = [each.boxes for each in first]
        logits, moved = self._refine(maps, regions)
        scores = logits.sigmoid() * torch.cat([each.scores for each in first])
        ranked = (each.sort(descending=True) for each in scores.split(list(map(len, regions))))
        return [
            Proposals(boxes[order], own)
            for boxes, (own, order) in zip(split_and_clip(moved, regions, images.sizes), ranked, strict=True)
        ]

    def _refine(self, maps: Maps, regions: list[Tensor]) -> tuple[Tensor, Tensor]:
        """For each region, the logit of how well its moved box fits an object, and that box."""
        table = with_image_numbers(regions)
        centres, sizes = centres_and_sizes(table[:, 1:])
        wider = torch.cat([table[:, :1], around(centres, tuning.CONTEXT / 2 * sizes.repeat(1, 2))], dim=1)
        pooled = pool_pyramid(maps, wider, tuning.BOX_SIDE, tuning.CONTEXT * tuning.FOURTH_LEVEL_SIDE)
        hidden = self.box_head(pooled.contiguous(memory_format=torch.channels_last))
        with full_precision(hidden):
            outputs = self.box_outputs(hidden.float())
        return outputs[:, 0], decode(outputs[:, 1:], table[:, 1:], tuning.DELTA_WEIGHTS)

    def _embed(self, maps: Maps, regions: Tensor) -> Tensor:
        pooled = pool(maps[-1], regions, CLIP_STRIDE, tuning.CLIP_SIDE)
        return F.normalize(attention_pool(self.backbone.body.attnpool, pooled).float(), dim=-1)

    def _adapt(self, embeddings: Tensor) -> Tensor:
        return embeddings + tuning.ADAPTER_SCALE * self.adapter(embeddings)
