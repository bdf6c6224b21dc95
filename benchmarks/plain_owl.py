"""The peer of `detect` and `finetune`: OWL-ViT through transformers' own processor and layers."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import batched_nms, box_convert
from transformers import OwlViTForObjectDetection, OwlViTProcessor

from ovd_corpus.hardware import choose_dtype, default_device
from ovd_corpus.owl_files import owl_folder
from ovd_trainer.inference.finding import Found

MODEL = "google/owlvit-base-patch32"
DETECTIONS = 100
CANDIDATES = 400
NMS = 0.6


class PlainOwl:
    """At its best: texts are embedded once, and the tower has fused attention and the fastest float type."""

    def __init__(self, names: Sequence[str]) -> None:
        self.device = default_device()
        self.dtype = choose_dtype(self.device)
        folder = owl_folder(MODEL)
        self.processor = OwlViTProcessor.from_pretrained(folder)
        self.model = OwlViTForObjectDetection.from_pretrained(folder, attn_implementation="sdpa")
        self.model.to(self.device).eval().requires_grad_(False)
        self.model.owlvit.vision_model.to(self.dtype)
        self.model.layer_norm.to(self.dtype)
        self.texts = self.embed(names)

    def embed(self, names: Sequence[str]) -> Tensor:
        prompts = [f"a photo of a {name}." for name in names]
        tokens = self.processor.tokenizer(prompts, padding=True, return_tensors="pt").to(self.device)
        towers = self.model.owlvit
        return towers.text_projection(towers.text_model(**tokens).pooler_output)

    def see(self, pictures: Sequence[Image.Image]) -> Tensor:
        """Features [images, rows, columns, width]."""
        pixels = self.processor(images=list(pictures), return_tensors="pt").pixel_values
        return self.model.image_embedder(pixels.to(self.device, self.dtype))[0].float()

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [images, patches, texts], and centre-and-size boxes as fractions of the image."""
        patches = features.flatten(1, 2)
        logits, _ = self.model.class_predictor(patches, self.texts.expand(len(patches), -1, -1))
        return logits, self.model.box_predictor(patches, features)

    @torch.no_grad()
    def find(self, features: Tensor, sizes: Sequence[tuple[int, int]]) -> list[Found]:
        found = []
        for logits, boxes, size in zip(*self.heads(features), sizes, strict=True):
            scores, pairs = logits.sigmoid().flatten().topk(CANDIDATES)
            queries = pairs % len(self.texts)
            corners = box_convert(boxes[pairs // len(self.texts)], "cxcywh", "xyxy").clamp(0, 1)
            kept = batched_nms(corners, scores, queries, NMS)[:DETECTIONS]
            in_pixels = box_convert(corners[kept], "xyxy", "xywh").cpu().numpy() * np.tile(size, 2)
            found.append(Found(in_pixels, scores[kept].cpu().numpy(), queries[kept].cpu().numpy()))
        return found
