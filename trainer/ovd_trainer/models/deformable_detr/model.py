"""The detector: encoder proposals, refined by a decoder whose queries are scored against text."""

import math

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from ovd_corpus.compiling import Compiler
from ovd_corpus.fast_paths import TRITON_KERNELS
from ovd_trainer.data.batches import Batch, Images
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import DetectionModel, Detections, Proposals, full_precision, text_similarity
from ovd_trainer.models.deformable_detr.geometry import Geometry, locate_tokens, sine_encoding
from ovd_trainer.models.deformable_detr.layers import (
    LEVELS,
    DecoderLayer,
    DeformableAttention,
    EncoderLayer,
    box_head,
    xavier_linear,
)
from ovd_trainer.models.deformable_detr.loss import Criterion
from ovd_trainer.models.deformable_detr.sampling import prove_kernels
from ovd_trainer.models.parts.backbones import build_backbone
from ovd_trainer.models.parts.open_corpus import build_goat
from ovd_trainer.models.parts.set_loss import Scored
from ovd_trainer.recipe import DetrSettings, GoatSettings

OBJECT_PRIOR = 0.01
NO_OBJECT = -30.0  # the logit of a token that may not propose
EDGE = 0.01  # nor may one this near the image's border
EPSILON = 1e-5


class DeformableDetr(DetectionModel):
    has_onnx = True

    def __init__(self, settings: DetrSettings, text_width: int, goat: GoatSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        depth = settings.decoder_layers
        self.backbone = build_backbone(settings.backbone)
        convolutions = [nn.Conv2d(channels, width, 1) for channels in self.backbone.channels]
        convolutions.append(nn.Conv2d(self.backbone.channels[-1], width, 3, stride=2, padding=1))
        for convolution in convolutions:
            assert convolution.bias is not None
            nn.init.xavier_uniform_(convolution.weight)
            nn.init.zeros_(convolution.bias)
        groups = min(32, width // 2)
        self.necks = nn.ModuleList(nn.Sequential(each, nn.GroupNorm(groups, width)) for each in convolutions)
        self.level_embeddings = nn.Parameter(torch.randn(LEVELS, width))
        self.encoder = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.encoder_layers))
        self.proposal_features = nn.Sequential(xavier_linear(width, width), nn.LayerNorm(width))
        self.objectness = nn.Linear(width, 1)
        self.proposal_boxes = box_head(width)
        nn.init.constant_(self.objectness.bias, math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR)))
        self.query_features = nn.Sequential(xavier_linear(2 * width, 2 * width), nn.LayerNorm(2 * width))
        self.decoder = nn.ModuleList(DecoderLayer(settings) for _ in range(depth))
        self.box_heads = nn.ModuleList(box_head(width) for _ in range(depth))
        self.text_heads = nn.ModuleList(nn.Linear(width, text_width) for _ in range(depth))
        self.criterion = Criterion(settings)
        self.goat = build_goat(goat, width, text_width)

    def forward(self, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]:
        proposals, states, boxes = self.predict(batch.images)
        features = torch.stack([head(state) for head, state in zip(self.text_heads, states, strict=True)])
        decoded = Scored(self._logits(features, vocabulary.embeddings), torch.stack(boxes))
        moved = vocabulary.open_embeddings
        open_logits = None if moved is None else self._logits(features, moved)
        with full_precision(features):
            return self.criterion(decoded, proposals, batch, vocabulary, open_logits)

    def detect(self, images: Images, texts: Tensor, limit: int, masks: bool = False) -> list[Detections]:
        _, states, boxes = self.predict(images, texts)
        logits = self._logits(self.text_heads[-1](states[-1]), texts).flatten(1)
        logits, pairs = logits.topk(min(limit, logits.shape[1]))
        corners = _in_pixels(_pick(boxes[-1], pairs // texts.shape[0]), images)
        return list(map(Detections, corners, logits.sigmoid(), pairs % texts.shape[0]))

    def propose(self, images: Images, texts: Tensor) -> list[Proposals]:
        proposals = self._propose(*self._encode(images), texts)
        logits, best = self._best(proposals)
        corners = _in_pixels(_pick(proposals.boxes[0], best), images)
        return [Proposals(*each) for each in zip(corners, logits.sigmoid(), strict=True)]

    def predict(
        self, images: Images, queries: Tensor | None = None
    ) -> tuple[Scored, list[Tensor], list[Tensor]]:
        """Every token's proposal, then each decoder layer's states and boxes."""
        memory, geometry = self._encode(images)
        proposals = self._propose(memory, geometry, queries)
        references = _pick(proposals.boxes[0].detach(), self._best(proposals)[1])
        seeds = self.query_features(sine_encoding(references, self.settings.width // 2)).float()
        positions, tokens = (half.contiguous() for half in seeds.chunk(2, dim=-1))
        filled = geometry.filled.repeat(1, 1, 2)[:, None]
        states = []
        boxes = []
        for layer, head in zip(self.decoder, self.box_heads, strict=True):
            on_levels = references[:, :, None] * filled
            tokens = layer(tokens, positions, on_levels, memory, geometry.inside, geometry.levels)
            states.append(tokens)
            boxes.append(_refine(references, head, tokens))
            references = boxes[-1].detach()
        return proposals, states, boxes

    def is_slow(self, parameter_name: str) -> bool:
        return super().is_slow(parameter_name) or ".offsets." in parameter_name

    def compile_layers(self, compiler: Compiler) -> None:
        super().compile_layers(compiler)
        compiler.layers([*self.encoder, *self.decoder])
        self.criterion.compile_parts(compiler)

    def _choose_sampling(self, device: torch.device) -> None:
        settings = self.settings
        shape = (settings.heads, settings.width // settings.heads, settings.points)
        is_fused = prove_kernels(self.fast_paths, device, self.wants_triton, *shape)
        for module in self.modules():
            if isinstance(module, DeformableAttention):
                module.is_fused = is_fused

    def _encode(self, images: Images) -> tuple[Tensor, Geometry]:
        if images.pixels.is_cuda and TRITON_KERNELS not in self.fast_paths.proofs:
            self._choose_sampling(images.pixels.device)
        features = self.backbone(images)
        maps = [neck(each) for neck, each in zip(self.necks, [*features, features[-1]], strict=True)]
        geometry = locate_tokens(images, [each.shape[2:] for each in maps])
        tokens = torch.cat([each.flatten(2).mT for each in maps], dim=1).float()
        centres = geometry.priors[..., :2]
        levels = [
            row.expand(each[0, 0].numel(), -1) for row, each in zip(self.level_embeddings, maps, strict=True)
        ]
        positions = sine_encoding(centres.flip(-1), self.settings.width // 2) + torch.cat(levels)
        centres = centres[:, :, None] * geometry.filled[:, None]
        cell = 1 / geometry.levels[None, None, :, :2]
        for layer in self.encoder:
            tokens = layer(tokens, positions, centres, cell, geometry.inside, geometry.levels)
        return tokens, geometry

    def _propose(self, memory: Tensor, geometry: Geometry, queries: Tensor | None) -> Scored:
        usable = ((geometry.priors > EDGE) & (geometry.priors < 1 - EDGE)).all(dim=-1, keepdim=True)
        features = self.proposal_features(memory).float()
        with full_precision(features):
            logits = self.objectness(features)
        if self.goat is not None:
            logits = logits + self.goat(features, queries)
        logits = logits.masked_fill(~usable, NO_OBJECT)
        return Scored(logits[None], _refine(geometry.priors, self.proposal_boxes, features)[None])

    def _best(self, proposals: Scored) -> tuple[Tensor, Tensor]:
        """The logits and token numbers of the proposals that become queries."""
        return proposals.logits[0, ..., 0].topk(min(self.settings.queries, proposals.logits.shape[2]))

    def _logits(self, features: Tensor, texts: Tensor) -> Tensor:
        return text_similarity(features, self.settings.logit_scale * texts.float()) + self.settings.logit_bias


def _refine(boxes: Tensor, head: nn.Module, features: Tensor) -> Tensor:
    with full_precision(features):
        return (boxes.logit(EPSILON) + head(features.float())).sigmoid()


def _in_pixels(boxes: Tensor, images: Images) -> Tensor:
    return box_convert(boxes, "cxcywh", "xyxy") * images.sizes.repeat(1, 2)[:, None]


def _pick(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes.take_along_dim(rows[..., None], dim=1)
