"""A training step of transformers' Deformable DETR, for the doctor and the benchmarks to compare with."""

from collections.abc import Callable

import torch
import transformers as hf

from ovd_trainer.data.batches import Batch
from ovd_trainer.models.base import mixed_precision
from ovd_trainer.models.parts.backbones import IMAGENET_MEAN, IMAGENET_STD, inside_mask
from ovd_trainer.models.parts.set_loss import true_boxes
from ovd_trainer.recipe import DetrSettings, Recipe

CLASSES = 91  # COCO's


def transformers_step(recipe: Recipe, batch: Batch, device: torch.device) -> Callable[[], None]:
    """Swin-T, with the recipe's sizes and optimiser. It does less: few classes, and no proposal loss."""
    settings = recipe.model
    assert isinstance(settings, DetrSettings)
    config = hf.DeformableDetrConfig(
        backbone_config=hf.SwinConfig(out_indices=[2, 3, 4], drop_path_rate=settings.backbone.drop_path),
        encoder_layers=settings.encoder_layers,
        decoder_layers=settings.decoder_layers,
        two_stage=True,
        with_box_refine=True,
        auxiliary_loss=True,
        num_labels=CLASSES,
        **dict.fromkeys(("dropout", "activation_dropout", "attention_dropout"), settings.dropout),
    )
    model = hf.DeformableDetrForObjectDetection(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.optimizer.lr, fused=True)
    pixels = (batch.images.pixels / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    pixels = pixels.permute(0, 3, 1, 2).contiguous().to(device)
    batch = batch.to(device)
    mask = inside_mask(batch.images.sizes, *pixels.shape[2:]).long()
    labels = [
        {"class_labels": torch.arange(count, device=device), "boxes": boxes[:count]}
        for boxes, count in zip(true_boxes(batch), batch.counts, strict=True)
    ]

    def step() -> None:
        with mixed_precision(device, recipe.run):
            loss = model(pixels, mask, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
        optimizer.step()
        optimizer.zero_grad()

    return step
