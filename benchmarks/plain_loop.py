"""Train OWL-ViT's heads and class vectors in a plain loop over transformers' model, and print AP by time.

Such a loop runs the frozen tower at every step. This one runs it once for each image and counts that time
again at each later visit, which gives the same weights and the same figure in a tenth of the wait.
"""

import random
from functools import partial
from typing import Annotated

import torch
import typer
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, sigmoid_focal_loss

from benchmarks.measure import timed
from benchmarks.plain_owl import PlainOwl
from ovd_manifests.records import ImageRecord
from ovd_manifests.shards import Sample
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.views import decode
from ovd_trainer.evaluation.metrics import Outcome, score

RATE = 4e-4
FOCAL_ALPHA = 0.3
Folder = Annotated[str, typer.Option(metavar="DIR")]


def main(shards: Folder, val_shards: Folder, steps: int = 2400, validations: int = 6) -> None:
    training = ShardSet(shards)
    validation = ShardSet(val_shards)
    owl = PlainOwl([each.name for each in training.classes])
    seen = [_see(owl, sample) for sample in training.read(0, training.images)]
    held_out = [_see(owl, sample) for sample in validation.read(0, validation.images)]
    learnt = [owl.texts, *owl.model.class_head.parameters(), *owl.model.box_head.parameters()]
    optimizer = torch.optim.AdamW([each.requires_grad_(True) for each in learnt], RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def learn(record: ImageRecord, features: Tensor) -> None:
        logits, boxes = owl.heads(features)
        _loss(logits[0], boxes[0], record).backward()
        torch.nn.utils.clip_grad_norm_(learnt, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    seconds = 0.0
    for step, (record, features, tower_seconds) in enumerate(random.Random(0).choices(seen, k=steps), 1):
        seconds += tower_seconds + timed(partial(learn, record, features))[1]
        if step % (steps // validations) == 0:
            outcomes = [
                Outcome(each, *owl.find(own, [(each.width, each.height)])) for each, own, _ in held_out
            ]
            figures = score(outcomes, validation.classes, validation.manifest.benchmark)["bbox"]
            print(f"step {step}: {seconds:.0f} s, AP {figures['AP']:.3f}, AP50 {figures['AP50']:.3f}")


def _see(owl: PlainOwl, sample: Sample) -> tuple[ImageRecord, Tensor, float]:
    return sample.record, *timed(lambda: owl.see([decode(sample.image, sample.record)]))


def _loss(logits: Tensor, boxes: Tensor, record: ImageRecord) -> Tensor:
    """OWL's own: focal, L1 and GIoU losses of equal weight, on pairs matched by the same costs."""
    objects = [item for item in record.objects if not item.crowd]
    classes = torch.tensor([item.classes[0] for item in objects], dtype=torch.int64)
    size = boxes.new_tensor([record.width, record.height] * 2)
    true = box_convert(boxes.new_tensor([item.bbox for item in objects]).view(-1, 4) / size, "xywh", "cxcywh")
    if_present = sigmoid_focal_loss(logits, torch.ones_like(logits), FOCAL_ALPHA)
    if_absent = sigmoid_focal_loss(logits, torch.zeros_like(logits), FOCAL_ALPHA)
    overlaps = generalized_box_iou(box_convert(boxes, "cxcywh", "xyxy"), box_convert(true, "cxcywh", "xyxy"))
    costs = (if_present - if_absent)[:, classes] + torch.cdist(boxes, true, p=1) + 1 - overlaps
    pairs = linear_sum_assignment(costs.detach().cpu())
    return (if_absent.sum() + costs[pairs].sum()) / max(1, len(objects))


if __name__ == "__main__":
    typer.run(main)
