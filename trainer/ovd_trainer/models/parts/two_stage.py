"""What the two-stage detectors share: proposals, then one or more stages that name and refine regions."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from ovd_trainer.data.batches import Batch, Images
from ovd_trainer.data.captions import CaptionTexts
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import DetectionModel, Detections, Proposals, text_similarity
from ovd_trainer.models.parts.alignment import alignment_losses
from ovd_trainer.models.parts.boxes import (
    DeltaWeights,
    decode,
    has_area,
    split_and_clip,
    with_image_numbers,
)
from ovd_trainer.models.parts.proposer import Proposer
from ovd_trainer.models.parts.regions import Matched, box_loss, class_loss, match_regions, sample_regions
from ovd_trainer.recipe import TwoStageSettings

Maps = Sequence[Tensor]


class TwoStageDetector(DetectionModel):
    settings: TwoStageSettings
    proposer: Proposer
    stage_ious: Sequence[float]  # the overlap from which each stage takes a region for an object

    @abstractmethod
    def features(self, images: Images) -> Maps: ...

    @abstractmethod
    def embed_regions(self, maps: Maps, regions: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        """The embeddings and box deltas of regions [n, (image, corners)]."""

    def classify(
        self, maps: Maps, proposals: list[Proposals], sizes: Tensor, texts: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Each image's final boxes, and the scores of them all, [regions, texts]."""
        regions = [each.boxes for each in proposals]
        probabilities = []
        for stage in range(len(self.stage_ious)):
            embeddings, _, regions = self._stage(maps, regions, sizes, stage)
            probabilities.append(self.logits(embeddings, texts).sigmoid())
        return regions, torch.stack(probabilities).mean(dim=0)

    def mask_losses(self, maps: Maps, matched: Matched, batch: Batch, step_images: int) -> dict[str, Tensor]:
        return {}

    def add_masks(self, maps: Maps, detections: list[Detections]) -> list[Detections]:
        return detections

    def forward(self, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]:
        settings = self.settings
        sizes = batch.images.sizes
        maps = self.features(batch.images)
        dense = self.proposer(maps)
        losses = defaultdict(
            lambda: dense.logits.new_zeros(()), self.proposer.losses(dense, batch, vocabulary)
        )
        proposals = self.proposer.select(dense, sizes, settings.train_proposals, settings.proposal_nms)
        regions = sample_regions(proposals, batch, settings, self.stage_ious[0])
        total = settings.regions * vocabulary.step_images
        for stage, iou in enumerate(self.stage_ious):
            matched = match_regions(regions, batch.boxes, iou)
            if stage == 0:
                losses |= self.mask_losses(maps, matched, batch, vocabulary.step_images)
            embeddings, deltas, regions = self._stage(maps, regions, sizes, stage)
            losses["class"] += class_loss(embeddings, matched, vocabulary, self.logits) / total
            losses["l1"] += box_loss(deltas, matched, batch.boxes, _delta_weights(stage)) / total
        return dict(losses)

    def align(self, images: Images, texts: CaptionTexts) -> dict[str, Tensor]:
        """The losses of images with captions. They reach neither the proposer nor the box and mask heads."""
        maps = self.features(images)
        stages = []
        proposals = self._propose(maps, images, (self.settings.train_proposals[0], texts.proposals))
        regions = [each.boxes for each in proposals]
        wholes = torch.nn.functional.pad(images.sizes, (2, 0)).float()
        for stage in range(len(self.stage_ious)):
            regions = [torch.cat([boxes, whole[None]]) for boxes, whole in zip(regions, wholes, strict=True)]
            embeddings, _, refined = self._stage(maps, regions, images.sizes, stage)
            stages.append(alignment_losses(embeddings, list(map(len, regions)), texts, self.logits))
            regions = [boxes[:-1] for boxes in refined]
        return {name: torch.stack([losses[name] for losses in stages]).sum() for name in stages[0]}

    def detect(self, images: Images, texts: Tensor, limit: int, masks: bool = False) -> list[Detections]:
        maps = self.features(images)
        proposals = self._propose(maps, images, self.settings.test_proposals, texts)
        regions, scores = self.classify(maps, proposals, images.sizes, texts)
        by_image = zip(regions, scores.split(list(map(len, regions))), strict=True)
        detections = [self._suppress(boxes, own, limit) for boxes, own in by_image]
        return self.add_masks(maps, detections) if masks else detections

    def propose(self, images: Images, texts: Tensor) -> list[Proposals]:
        return self._propose(self.features(images), images, self.settings.test_proposals, texts)

    def logits(self, embeddings: Tensor, texts: Tensor) -> Tensor:
        return self.settings.logit_scale * text_similarity(embeddings, texts) + self.settings.logit_bias

    @torch.no_grad()
    def _propose(
        self, maps: Maps, images: Images, limits: tuple[int, int], queries: Tensor | None = None
    ) -> list[Proposals]:
        return self.proposer.select(
            self.proposer(maps, queries), images.sizes, limits, self.settings.proposal_nms
        )

    def _stage(
        self, maps: Maps, regions: list[Tensor], sizes: Tensor, stage: int
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Embeddings, deltas, and each image's regions as those deltas refine them."""
        table = with_image_numbers(regions)
        embeddings, deltas = self.embed_regions(maps, table, stage)
        refined = decode(deltas.detach(), table[:, 1:], _delta_weights(stage))
        return embeddings, deltas, split_and_clip(refined, regions, sizes)

    def _suppress(self, boxes: Tensor, scores: Tensor, limit: int) -> Detections:
        """A box is suppressed only by better ones, so the best few decide it unless too few of them stay."""
        rows, queries = ((scores > self.settings.score_threshold) & has_area(boxes)[:, None]).nonzero().T
        values = scores[rows, queries]
        count = 4 * limit
        while True:
            best = values.topk(min(count, len(values))).indices
            kept = best[
                batched_nms(boxes[rows[best]], values[best], queries[best], self.settings.nms)[:limit]
            ]
            if len(kept) == limit or count >= len(values):
                return Detections(boxes[rows[kept]], values[kept], queries[kept])
            count *= 4


def _delta_weights(stage: int) -> DeltaWeights:
    return 10.0 * (stage + 1), 5.0 * (stage + 1)
