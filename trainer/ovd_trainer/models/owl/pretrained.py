"""The image side of transformers' OWL: a feature and a box for each patch, and their scores for texts."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ovd_corpus.owl_files import load_owl, towers
from ovd_trainer.data.batches import Images
from ovd_trainer.models.base import full_precision
from ovd_trainer.models.owl.cache import FeatureCache
from ovd_trainer.models.owl.frozen_tower import FrozenTower
from ovd_trainer.recipe import OwlSettings

MEAN = (0.48145466, 0.4578275, 0.40821073)  # CLIP's
STD = (0.26862954, 0.26130258, 0.27577711)
GREY = 127.5  # what OWL's authors padded with
TUNED_PARTS = {
    "added": (),
    "class_head": ("class_head",),
    "whole": ("tower", "norm", "class_head", "box_head"),
}


class Patches(NamedTuple):
    """A batch's patches, row by row on one grid."""

    features: Tensor  # [images, rows, columns, width]
    boxes: Tensor  # float32 [images, patches, 4]: corners in pixels
    inside: Tensor  # bool [images, patches]: false where only a larger neighbour in the batch has a patch
    sizes: Tensor  # float32 [images, 2]: the width and height that a patch covers, in pixels


class Embedded(NamedTuple):
    """What the class head makes of each patch, in float32."""

    vectors: Tensor  # [images, patches, text width], of unit length
    shifts: Tensor  # [images, patches, 1]
    scales: Tensor

    def logits(self, texts: Tensor) -> Tensor:
        with full_precision(texts):
            return (self.vectors @ texts.float().T + self.shifts) * self.scales


class PretrainedOwl(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, folder: Path, settings: OwlSettings, precision: str) -> None:
        super().__init__()
        model = load_owl(folder)
        self.tower = towers(model).vision_model
        self.norm = model.layer_norm
        self.class_head = model.class_head
        self.box_head = model.box_head
        self.objectness_head = getattr(model, "objectness_head", None)  # OWLv2 has one
        self.width: int = self.tower.config.hidden_size
        self.patch: int = self.tower.config.patch_size
        self.grid: int = self.tower.config.image_size // self.patch
        self.fit = settings.fit
        self.precision = precision
        self.cache: FeatureCache | None = None
        self.frozen: FrozenTower | None = None
        self.register_buffer("mean", 255 * torch.tensor(MEAN), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(STD), persistent=False)
        for name in TUNED_PARTS[settings.tune]:
            self.get_submodule(name).requires_grad_(True)

    @property
    def is_frozen(self) -> bool:
        return not self.norm.weight.requires_grad

    def forward(self, images: Images) -> Patches:
        """Each image is seen alone, or with others of its size, so that its company changes nothing."""
        sizes = images.sizes.tolist()
        pictures = [each[:height, :width] for each, (width, height) in zip(images.pixels, sizes, strict=True)]
        seen = self.cache.fetch(pictures, self._see) if self.cache else self._see(pictures)
        rows = max(len(features) for features, _ in seen)
        columns = max(features.shape[1] for features, _ in seen)

        def pad(grid: Tensor) -> Tensor:
            return F.pad(grid, (0, 0, 0, columns - grid.shape[1], 0, rows - len(grid)))

        features = torch.stack([pad(features) for features, _ in seen])
        boxes = torch.stack([pad(boxes) for _, boxes in seen]).flatten(1, 2)
        inside = torch.stack([pad(torch.ones_like(boxes[..., :1], dtype=torch.bool)) for _, boxes in seen])
        return Patches(features, boxes, inside.flatten(1), self.patch_sizes(images.sizes))

    def patch_sizes(self, image_sizes: Tensor) -> Tensor:
        """See `Patches.sizes`."""
        sizes = image_sizes.float()
        if self.fit != "stretch":
            return torch.full_like(sizes, self.patch)
        return sizes / (sizes.amax(dim=1, keepdim=True) / self.patch).ceil().clamp(min=self.grid)

    def embed(self, patches: Patches) -> Embedded:
        head = self.class_head
        features = patches.features.flatten(1, 2)
        vectors = head.dense0(features)
        with full_precision(features):
            precise = features.float()
            scales = F.elu(head.logit_scale(precise)) + 1
            return Embedded(F.normalize(vectors.float(), dim=-1), head.logit_shift(precise), scales)

    def see_batch(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Features [images, rows, columns, width] and their boxes, for pixels [images, height, width, 3]."""
        _, height, width, _ = pixels.shape
        grid = max(self.grid, math.ceil(max(height, width) / self.patch))
        rows = math.ceil(height / self.patch) if self.fit == "trim" else grid
        columns = math.ceil(width / self.patch) if self.fit == "trim" else grid
        normalised = (
            self._fitted(pixels, rows * self.patch, columns * self.patch).sub_(self.mean).div_(self.std)
        )
        tokens = self._encode(self._tokens(normalised, grid, rows, columns))
        features = self.norm(tokens[:, 1:] * tokens[:, :1]).unflatten(1, (rows, columns))
        if self.is_frozen and torch.is_autocast_enabled(pixels.device.type):
            features = features.to(torch.get_autocast_dtype(pixels.device.type))
        corners = self._boxes(features, grid)
        if self.fit != "stretch":
            return features, corners * (grid * self.patch)
        left, top, right, bottom = corners.unbind(dim=-1)
        return features, torch.stack([left * width, top * height, right * width, bottom * height], dim=-1)

    def _fitted(self, pixels: Tensor, height: int, width: int) -> Tensor:
        if self.fit == "stretch":
            planes = F.interpolate(pixels.permute(0, 3, 1, 2).float(), (height, width), mode="bicubic")
            return planes.permute(0, 2, 3, 1)
        return F.pad(
            pixels.float(), (0, 0, 0, width - pixels.shape[2], 0, height - pixels.shape[1]), value=GREY
        )

    def _see(self, pictures: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        by_size = defaultdict(list)
        for number, picture in enumerate(pictures):
            by_size[picture.shape].append(number)
        seen: dict[int, tuple[Tensor, Tensor]] = {}
        for numbers in by_size.values():
            # One image's activations fit a processor's cache, where a batch's do not.
            for batch in [[each] for each in numbers] if self.mean.is_cpu else [numbers]:
                features, boxes = self.see_batch(torch.stack([pictures[number] for number in batch]))
                seen.update(zip(batch, zip(features, boxes, strict=True), strict=True))
        return [seen[number] for number in range(len(pictures))]

    def _tokens(self, pixels: Tensor, grid: int, rows: int, columns: int) -> Tensor:
        """The pixels are the top left `rows` and `columns` of a square, whose other patches are left out."""
        embeddings = self.tower.embeddings
        patches = embeddings.patch_embedding(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        first, positions = embeddings.position_embedding.weight.split([1, self.grid**2])
        positions = positions.unflatten(0, (self.grid, self.grid))
        if grid != self.grid:
            planes = F.interpolate(positions.permute(2, 0, 1)[None], (grid, grid), mode="bicubic")
            positions = planes[0].permute(1, 2, 0)
        whole = (embeddings.class_embedding + first).expand(len(pixels), 1, -1)
        return torch.cat([whole, (patches + positions[:rows, :columns]).flatten(1, 2)], dim=1)

    def _encode(self, tokens: Tensor) -> Tensor:
        tokens = self.tower.pre_layernorm(tokens)
        if self.is_frozen and FrozenTower.suits(tokens.device, self.precision, self.tower.config):
            self.frozen = self.frozen or FrozenTower(self.tower.encoder.layers)
            tokens = self.frozen(tokens)
        else:
            for layer in self.tower.encoder.layers:
                tokens = layer(tokens, None)
        return self.tower.post_layernorm(tokens.float())

    def _boxes(self, features: Tensor, grid: int) -> Tensor:
        """Corners, as fractions of the square. Each box starts on its patch's lower right corner."""
        head = self.box_head
        hidden = F.gelu(head.dense1(F.gelu(head.dense0(features))))
        _, rows, columns, _ = features.shape
        with full_precision(features):
            steps = [torch.arange(1, count + 1, device=features.device) / grid for count in (columns, rows)]
            centres = torch.stack(torch.meshgrid(*steps, indexing="xy"), dim=-1)
            priors = torch.cat([centres, torch.full_like(centres, 1 / grid)], dim=-1)
            bias = torch.log(priors + 1e-4) - torch.log1p(1e-4 - priors)
            centre, size = (head.dense2(hidden.float()) + bias).sigmoid().chunk(2, -1)
            return torch.cat([centre - size / 2, centre + size / 2], dim=-1)
