"""Faster R-CNN's training step against torchvision's, and what GOAT, OCC and NCE add to one."""

import statistics
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn
from torchvision.models import resnet50
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from benchmarks.measure import Result, timed
from benchmarks.training import photograph_shards, photographs
from ovd_corpus.hardware import default_device
from ovd_corpus.vectors import unit
from ovd_manifests.store import Store
from ovd_trainer.data.batches import Batch
from ovd_trainer.data.captions import Captions
from ovd_trainer.data.labels import Labels
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.distributed import Ranks
from ovd_trainer.models.base import mixed_precision
from ovd_trainer.recipe import Recipe, load_recipe
from ovd_trainer.training.state import open_state
from ovd_trainer.training.step import StepData, accumulate, exchange, prepare
from tests.trainer.samples import open_loader

Step = Callable[[], None]
TEXT_WIDTH = 1024
CLASSES = 48
WORDS = 10  # a COCO image's captions have about ten concepts
CLUSTERS = 1024
# Images in a step, their short side, regions in each, and rounds to discard and to time. A GPU runs the
# recipe's sizes. A processor takes a quarter of its regions and pixels.
SIZES = {"cpu": (1, 400, 128, 1, 5), "cuda": (2, 800, 512, 5, 20)}


def run(data: Path) -> Iterator[Result]:
    ranks = Ranks(default_device())
    images, side, regions, *rounds = SIZES[ranks.device.type]
    sizes = [f"batch={images}", f"augment.short_sides=[{side}]", f"model.regions={regions}", "run.workers=0"]
    sizes += ["model.backbone.pretrained=false", "optimizer.lr=0"]
    plain = load_recipe("ov_coco_base", sizes)
    with TemporaryDirectory() as folder:
        shards = photograph_shards(Path(folder, "shards"), photographs(None), 64, TEXT_WIDTH)
        out = Store(folder)
        with closing(open_loader(shards, plain)) as loader:
            step = exchange(lambda: next(loader), bool, ranks)
        batch = step.own[0].batch
        name = "Faster R-CNN C4, R50, {} x {} x {}, {} regions".format(
            *batch.images.pixels.shape[:3], regions
        )
        ours, theirs = _in_turn(
            [_our_step(plain, shards, out, step, ranks), _their_step(plain, batch, ranks.device)], *rounds
        )
        yield Result(f"{name}: training step", images / ours, "images/s", "torchvision", images / theirs)

        aligned = [*sizes, f"alignment.proposals={regions // 16}"]
        recipes = [
            load_recipe("ov_coco_base", aligned + more)
            for more in (["goat={weight: 1, train_vectors: classes}"], [])
        ]
        steps = [_our_step(recipe, shards, out, step, ranks, captioned=True) for recipe in recipes]
        added, without = _in_turn(steps, *rounds)
        yield Result(
            f"{name}: step with captions, GOAT, OCC and NCE", added, "s", "without the three", without
        )


def _in_turn(steps: list[Step], discard: int, repeats: int) -> list[float]:
    """Each step's median seconds. They alternate, so that a busy spell slows them alike."""
    rounds = [[timed(step)[1] for step in steps] for _ in range(discard + repeats)]
    return [statistics.median(seconds) for seconds in zip(*rounds[discard:], strict=True)]


def _our_step(
    recipe: Recipe, shards: ShardSet, out: Store, data: StepData, ranks: Ranks, captioned: bool = False
) -> Step:
    """Texts are random vectors, as many as a real step has. With GOAT come OCC and NCE."""
    state = open_state(recipe, shards, out, None, ranks)
    rng = np.random.default_rng(0)
    module = prepare(state.model, recipe.run, ranks)
    captions = None

    def texts(count: int) -> Labels:
        vectors = unit(rng.normal(size=(count, TEXT_WIDTH))).astype(np.float16)
        return Labels.unspelt(
            rng.integers(2**62, size=count), np.arange(count) % len(shards.classes), vectors
        )

    state.negatives.bank = texts(CLASSES - len(shards.classes))
    if captioned:  # the box images serve as the caption images too
        added = bool(recipe.goat.weight)
        shards.manifest.counts["image_captions"] = shards.images
        centroids = texts(CLUSTERS).embeddings.astype(np.float32) if added else None
        state.additions.captions = Captions(shards, recipe, centroids)
        state.additions.shifts = texts(len(shards.classes)).embeddings / 10 if added else None
        labels = [texts(1 + WORDS) for _ in data.targets]
        for each in labels:
            each.classes[0] = -1
        captions = data._replace(everyone=[data.everyone[0]._replace(labels=labels)])

    def step() -> None:
        accumulate(state, module, data, ranks, captions)
        state.optimizer.clip().item()
        state.optimizer.step(recipe.optimizer.lr)

    return step


def _their_step(recipe: Recipe, batch: Batch, device: torch.device) -> Step:
    """The same layers, anchors, counts and optimiser, with a plain classifier of as many classes."""
    resnet = resnet50(norm_layer=FrozenBatchNorm2d)
    settings = recipe.model
    for frozen in (resnet.conv1, resnet.layer1):
        frozen.requires_grad_(False)
    for name, norm in resnet.named_modules():
        if name.endswith("bn3"):
            norm.weight.fill_(0.1)  # with random weights, activations would otherwise overflow
    backbone = nn.Sequential(OrderedDict(list(resnet.named_children())[:7]))
    backbone.out_channels = 1024
    model = FasterRCNN(
        backbone,
        min_size=recipe.augment.short_sides[0],
        rpn_anchor_generator=AnchorGenerator((settings.anchor_sizes,), ((0.5, 1.0, 2.0),)),
        rpn_pre_nms_top_n_train=settings.train_proposals[0],
        rpn_post_nms_top_n_train=settings.train_proposals[1],
        box_roi_pool=MultiScaleRoIAlign(["0"], settings.pool_size, 0),
        box_head=nn.Sequential(resnet.layer4, resnet.avgpool),
        box_predictor=FastRCNNPredictor(2048, CLASSES + 1),
        box_batch_size_per_image=settings.regions,
    ).to(device)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, recipe.optimizer.lr, momentum=0.9, weight_decay=1e-4)
    sized = zip(batch.images.pixels.to(device), batch.images.sizes.tolist(), strict=True)
    pictures = [pixels[:height, :width].permute(2, 0, 1) / 255 for pixels, (width, height) in sized]
    targets = [{"boxes": own, "labels": torch.ones_like(own[:, 0]).long()} for own in batch.boxes.to(device)]

    def step() -> None:
        with mixed_precision(device, recipe.run):
            loss = sum(model(pictures, targets).values())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
