"""Targets and losses against worked cases, and against their formulas written out as loops."""

import math
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder, Matcher

from ovd_trainer.data.batches import Batch, Images
from ovd_trainer.data.captions import Captions
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models import build_model
from ovd_trainer.models.base import text_similarity
from ovd_trainer.models.centernet2.heatmap import (
    HeatmapProposer,
    count_targets,
    heatmap_targets,
    locate_cells,
)
from ovd_trainer.models.faster_rcnn.anchors import AnchorProposer
from ovd_trainer.models.frozen_clip.overlap import OverlapProposer
from ovd_trainer.models.frozen_clip.zero_shot import ZeroShot, measure_wholeness
from ovd_trainer.models.parts import boxes as box_ops
from ovd_trainer.models.parts.alignment import alignment_losses
from ovd_trainer.models.parts.boxes import pool_pyramid
from ovd_trainer.models.parts.open_corpus import Goat
from ovd_trainer.models.parts.regions import box_loss, class_loss, match_regions
from ovd_trainer.models.parts.two_stage import TwoStageDetector
from ovd_trainer.recipe import CenterNet2Settings, FasterRcnnSettings, FrozenClipSettings, GoatSettings
from ovd_trainer.seeds import seeded
from tests.trainer.open_samples import open_recipe
from tests.trainer.samples import WIDTH

SEEDS, FEW = st.integers(0, 999), settings(max_examples=10)
CPU = torch.device("cpu")


def score(embeddings, texts):
    return 50 * text_similarity(embeddings, texts)


def bce(region, text, positive):
    logit = 50 * float(region.double() @ torch.as_tensor(text).double() / region.norm())
    return math.log1p(math.exp(-logit if positive else logit))


def random_boxes(*shape, side=64):
    corners = torch.rand(*shape, 2) * side / 2
    return torch.cat([corners, corners + 2 + torch.rand(*shape, 2) * (side / 2 - 2)], dim=-1)


def one_image(boxes, side=64):
    images = Images(torch.zeros(1, side, side, 3), torch.tensor([[side, side]]))
    return Batch(images, boxes[None] if len(boxes) else torch.zeros(1, 1, 4), [len(boxes)], [], [], [], 0)


def targets_by_cell(boxes):
    cells = torch.cat(locate_cells(256, 256, CPU))
    targets = heatmap_targets(cells, torch.tensor(boxes, dtype=torch.float32))
    columns = zip(cells[:, :3].long().tolist(), *(each.tolist() for each in targets), strict=True)
    return {tuple(cell): type(targets)(*values) for cell, *values in columns}


def test_heatmap_targets_of_a_small_box():
    # Centre (30, 21), half-diagonal 16.2: the finest level only. 2 x area / 81 is 11.6, so r² is 16.
    cells = targets_by_cell([[17, 12, 43, 30]])
    assert [cell for cell, each in cells.items() if each.centres] == [(28, 20, 8)]
    # The row at y = 12 lies on the box's edge, not inside it.
    assert {cell for cell, each in cells.items() if each.regressed} == {
        (x, y, 8) for x in (20, 28, 36) for y in (20, 28)
    }
    assert cells[36, 28, 8].distances == [19 / 8, 16 / 8, 7 / 8, 2 / 8]
    assert cells[36, 20, 8].heat == pytest.approx(math.exp(-37 / 16))
    assert cells[28, 20, 8].heat == cells[24, 24, 16].heat == cells[64, 64, 128].heat == 1
    assert cells[44, 20, 8].heat == 0  # exp(-197 / 16) is below the floor


def test_heatmap_targets_on_two_levels_and_in_conflict():
    # The first has centre (70, 60), half-diagonal 75 and r² 266.7; the second centre (78, 60) and r² 16.
    cells = targets_by_cell([[10, 15, 130, 105], [66, 50, 90, 70]])
    assert {cell for cell, each in cells.items() if each.centres} == {(68, 60, 8), (72, 56, 16), (76, 60, 8)}
    assert cells[76, 60, 8].distances == [10 / 8, 10 / 8, 14 / 8, 10 / 8]  # the second's own centre
    assert cells[76, 68, 8].distances == [66 / 8, 53 / 8, 54 / 8, 37 / 8]  # 100 / 266.7 beats 68 / 16
    assert cells[84, 60, 8].distances == [18 / 8, 10 / 8, 6 / 8, 10 / 8]  # outside the first's nine
    assert cells[84, 60, 8].heat == pytest.approx(math.exp(-196 * 81 / 21600))
    assert sum(each.regressed for each in cells.values()) == 9 + 3 + 9


@FEW
@given(st.integers(0, 4), SEEDS)
def test_the_heatmap_losses(count, seed):
    torch.manual_seed(seed)
    proposer, batch = (
        HeatmapProposer(CenterNet2Settings(width=32, convolutions=1), None),
        one_image(random_boxes(count)),
    )
    dense = proposer([torch.randn(1, 32, side, side) for side in (8, 4, 2, 1, 1)])
    dense = dense._replace(
        logits=4 * torch.randn_like(dense.logits), offsets=3 * torch.rand_like(dense.offsets)
    )
    targets, focal, giou = heatmap_targets(dense.places, batch.boxes[0, :count]), 0, []
    for logit, guess, heat, centres, regressed, true in zip(
        dense.logits[0], dense.offsets[0], *targets, strict=True
    ):
        p = min(max(float(logit.sigmoid()), 1e-4), 1 - 1e-4)
        focal += -0.25 * (1 - p) ** 2 * math.log(p) * float(centres)
        focal += -0.75 * (1 - float(heat)) ** 4 * p**2 * math.log(1 - p) * (p < 0.85)
        if regressed:
            signs = torch.tensor([[-1, -1, 1, 1]])
            giou.append(1 - float(ops.generalized_box_iou(signs * guess, signs * true)))
    losses = proposer.losses(dense, batch, SimpleNamespace(step_counts=count_targets(batch)))
    assert losses["proposal_class"].item() == pytest.approx(0.5 * focal / max(count, 1), rel=1e-4)
    assert losses["proposal_giou"].item() == pytest.approx(sum(giou) / max(len(giou), 1), rel=1e-4)


def test_a_heatmap_proposal_is_scored_by_the_root_and_never_lies_in_padding():
    proposer = HeatmapProposer(CenterNet2Settings(width=32, convolutions=1), None)
    dense = proposer([torch.zeros(1, 32, side, side) for side in (8, 4, 2, 1, 1)])
    logits = torch.full_like(dense.logits, -20)
    logits[0, 9], logits[0, 7] = math.log(0.25 / 0.75), 5  # the cells at (12, 12) and (60, 4)
    dense = dense._replace(logits=logits, offsets=torch.tensor([2.0, 1, 0.5, 3]).expand_as(dense.offsets))
    ((boxes, scores),) = proposer.select(dense, torch.tensor([[50, 64]]), (10, 10), 0.9)
    assert boxes.tolist() == [[0, 4, 16, 36]] and scores.tolist() == pytest.approx([0.5])


@FEW
@given(st.integers(1, 4), SEEDS)
def test_the_anchor_losses_against_torchvisions_matcher_and_coder(count, seed):
    torch.manual_seed(seed)
    proposer = AnchorProposer(FasterRcnnSettings(anchor_sizes=(16, 32), anchor_samples=1000), 8, None)
    truth, dense = random_boxes(count), proposer([30 * torch.randn(1, 8, 4, 4)])
    assert dense.places[1].tolist() == [0, 0, 16, 16] and ops.box_area(
        dense.places[3]
    ).item() == pytest.approx(32**2)
    matches = Matcher(0.7, 0.3, allow_low_quality_matches=True)(ops.box_iou(truth, dense.places))
    used, positive = matches != Matcher.BETWEEN_THRESHOLDS, matches >= 0
    wanted = BoxCoder((1, 1, 1, 1)).encode_single(truth[matches[positive]], dense.places[positive])
    expected = [
        F.binary_cross_entropy_with_logits(dense.logits[0, used], positive[used].float(), reduction="sum"),
        F.l1_loss(dense.offsets[0, positive], wanted, reduction="sum"),
    ]
    losses = proposer.losses(dense, one_image(truth), SimpleNamespace(step_images=2))
    torch.testing.assert_close([2000 * each for each in losses.values()], expected, rtol=1e-4, atol=1e-4)


@FEW
@given(st.lists(st.integers(0, 2), max_size=40), st.integers(1, 20))
def test_sampling_keeps_to_its_share(kinds, count):
    kinds = torch.tensor(kinds)
    positives, negatives = box_ops.sample(kinds == 1, kinds == 0, count, 0.25)
    assert (kinds[positives] == 1).all() and (kinds[negatives] == 0).all()
    assert len(positives.unique()) == min((kinds == 1).sum(), max(1, count // 4))
    assert len(negatives.unique()) == min((kinds == 0).sum(), count - len(positives))


@FEW
@given(SEEDS, st.sampled_from([0, 0.2]))
def test_the_region_losses_with_and_without_occ(seed, weight):
    torch.manual_seed(seed)
    truth, texts = random_boxes(2, 3), F.normalize(torch.randn(2, 5, WIDTH), dim=-1)
    truth[1, 1:] = 0  # padding
    regions = [torch.cat([own[:1] + torch.rand(1, 4) / 9, random_boxes(9)]) for own in truth]
    targets, active = torch.randint(5, (2, 3)), torch.rand(2, 5) < 0.8
    spared = (torch.rand(2, 3, 5) < 0.3) | F.one_hot(targets, 5).bool()
    vocabulary = Vocabulary(texts[0], None, active, targets, spared, 4, 2, None, texts[1], weight)
    embeddings, deltas, sums, l1 = torch.randn(20, WIDTH), torch.randn(20, 4), [0, 0], 0
    for row, box in enumerate(torch.cat(regions)):
        image = row // 10
        overlap, nearest = ops.box_iou(box[None], truth[image])[0].max(dim=0)
        if is_object := overlap >= 0.5:
            wanted = BoxCoder((10, 10, 5, 5)).encode_single(truth[image, nearest][None], box[None])
            l1 += (deltas[row] - wanted).abs().sum().item()
            torch.testing.assert_close(box_ops.decode(wanted[0], box, (10, 5)), truth[image, nearest])
        for kind, column in np.ndindex(2, 5):
            if is_object and column == targets[image, nearest]:
                sums[kind] += bce(embeddings[row], texts[kind, column], True)
            elif active[image, column] and not (is_object and spared[image, nearest, column]):
                sums[kind] += bce(embeddings[row], texts[kind, column], False)
    matched = match_regions(regions, truth, 0.5)
    expected = (sums[0] + weight * sums[1]) / (1 + weight)
    assert class_loss(embeddings, matched, vocabulary, score).item() == pytest.approx(expected, rel=1e-4)
    assert box_loss(deltas, matched, truth, (10, 5)).item() == pytest.approx(l1, rel=1e-4)


def test_regions_pool_from_the_level_of_their_size():
    maps = [torch.full((1, 1, 1024 >> level, 1024 >> level), float(level)) for level in range(3, 8)]
    regions = torch.tensor([[0.0, 0, 0, side, side] for side in (900, 20, 224, 223, 448, 447)])
    assert pool_pyramid(maps, regions, 2).mean(dim=(1, 2, 3)).round().tolist() == [5, 3, 4, 3, 5, 4]


@pytest.mark.parametrize("width", [8, 64])
def test_goat_is_the_mean_cosine_with_its_texts(width):
    goat = Goat(GoatSettings(weight=3, test_vectors="queries"), width, WIDTH)
    features, (centroids, queries) = torch.randn(2, 5, width), F.normalize(torch.randn(2, 7, WIDTH), dim=-1)
    goat.aim(centroids.numpy())
    for found, texts in ((goat(features), centroids), (goat(features, queries / 2), queries)):
        cosines = F.cosine_similarity(goat.projection(features)[:, :, None], texts, dim=-1)
        torch.testing.assert_close(found[..., 0], 3 * cosines.mean(dim=-1))


@FEW
@given(SEEDS, st.sampled_from([1, 2, 3, 6]), st.sampled_from([1, 2, 4]))
def test_alignment_and_nce_whatever_the_micro_batch(inputs, seed, micro_batch, shared):
    torch.manual_seed(seed)
    (shards, corpus), recipe = inputs[1], open_recipe("faster_rcnn", f"alignment.shared_images={shared}")
    captions, samples = Captions(shards, recipe, corpus.centroids(3)), list(shards.read(0, 6))
    labels = [captions.draw(sample, [], seeded(seed)) for sample in samples]
    regions = [torch.randn(1 + count, WIDTH) for count in (3, 1, 2, 0, 3, 3)]
    words = F.normalize(torch.tensor(shards.prompts()).float().mean(dim=1))
    centroids, expected = torch.from_numpy(corpus.centroids(3)), dict.fromkeys(("word", "caption", "nce"), 0)
    for image, (sample, (*proposals, whole)) in enumerate(zip(samples, regions, strict=True)):
        own, group = sample.record.concepts, [n for n in range(6) if n // shared == image // shared]
        assert any(np.array_equal(labels[image].embeddings[0], each) for each in sample.embeddings)
        expected["caption"] += 0.1 * sum(bce(whole, labels[n].embeddings[0], n == image) for n in group)
        size = min(len(own), len(proposals))
        pairings = [
            list(zip(r, w, strict=True))
            for r in permutations(proposals, size)
            for w in permutations(own, size)
        ]
        for region, word in max(pairings, key=lambda pairs: sum(r @ words[w] / r.norm() for r, w in pairs)):
            lacked = [each for n in group for each in samples[n].record.concepts if each not in own]
            expected["word"] += 0.01 * sum(bce(region, words[each], each == word) for each in [word, *lacked])
            others = set(range(3)) - {int((centroids @ words[word]).argmax())}
            expected["nce"] += 0.01 * 0.2 * sum(bce(region, centroids[each], False) for each in others)
    found = dict.fromkeys(expected, 0)
    for first in range(0, 6, micro_batch):
        some, texts = (
            regions[first : first + micro_batch],
            captions.texts(labels, range(first, first + micro_batch)),
        )
        for name, loss in alignment_losses(torch.cat(some), list(map(len, some)), texts, score).items():
            found[name] += 6 * loss.item()
    assert found == pytest.approx(expected, rel=2e-3)


@FEW
@given(SEEDS, st.integers(0, 3))
def test_overlap_losses(seed, count):
    torch.manual_seed(seed)
    proposer, truth = OverlapProposer(32, None), random_boxes(count, side=128)
    dense = proposer([torch.randn(1, 32, side, side) for side in (16, 8, 4, 2)])
    boxes, scores = (
        each.detach() for each in proposer.decode(dense.logits[0], dense.offsets[0], dense.places)
    )
    overlaps, taken = ops.box_iou(boxes, truth).tolist(), {}
    for number, (left, top, right, bottom) in enumerate(truth.tolist()):
        width, height, fits = right - left, bottom - top, {}
        best_stride = min(max(math.sqrt(width * height) / 5, 8), 64)
        for cell, (x, y, stride) in enumerate(dense.places.tolist()):
            across = abs(x - left - width / 2) / max(width / 2, 0.6 * stride)
            off = max(across, abs(y - top - height / 2) / max(height / 2, 0.6 * stride))
            if off < 1 and stride / 2 <= best_stride <= 2 * stride:
                fits[cell] = (overlaps[cell][number] + 0.01) ** 3 * scores[cell] ** 0.25 * (1.2 - off)
        assert fits
        for cell in sorted(fits, key=fits.get)[-9:]:
            taken[cell] = max(taken.get(cell, (0, 0)), (overlaps[cell][number], number))
    focal = 0
    for cell, p in enumerate(scores.tolist()):
        wanted = taken.get(cell, (0,))[0]
        focal -= (p - wanted) ** 2 * (wanted * math.log(p) + (1 - wanted) * math.log(1 - p))
    giou = sum(1 - ops.generalized_box_iou(boxes[[c]], truth[[n]]).item() for c, (_, n) in taken.items())
    found = proposer.losses(dense, one_image(truth, 128), SimpleNamespace(step_images=1))
    expected = np.array([focal, 2 * giou]) / ((len(taken) + 40) / 2)
    assert [each.item() for each in found.values()] == pytest.approx(expected, rel=1e-3)


@FEW
@given(SEEDS, st.sampled_from([1, 5, 20, 500]), st.sampled_from([0.05, 0.5]))
def test_suppressing_the_best_few_equals_suppressing_all(seed, limit, overlap):
    torch.manual_seed(seed)
    boxes, scores = random_boxes(60), torch.rand(60, 7)
    model = SimpleNamespace(settings=FasterRcnnSettings(nms=overlap, score_threshold=0))
    alone = [scores[ops.nms(boxes, column, overlap), query] for query, column in enumerate(scores.T)]
    expected = torch.cat(alone).sort(descending=True).values[:limit]
    assert TwoStageDetector._suppress(model, boxes, scores, limit).scores.equal(expected)


def test_clips_opinion_has_rivals_even_for_one_query():
    (cat, dog, wall), zero_shot = (
        torch.eye(3),
        ZeroShot(FrozenClipSettings(trained_share=0.5, novel_share=1), 3),
    )
    zero_shot.remember(cat[None].numpy(), torch.stack([cat, wall]).numpy())
    region, head = F.normalize(torch.tensor([[1, 1.01, 0.99]])), torch.tensor([[0.3, 0.6]])
    opinion = (50 * region[0]).softmax(dim=0)
    # The region is its whole image, of one cell.
    seen = region, region[None, None], torch.tensor([[0.0, 0, 0, 32, 32]]), torch.tensor([[32, 32]])
    novel = opinion[1] * (1 / 0.3) ** 0.7 / 1.5
    expected = torch.stack([(0.3 * opinion[0]).sqrt(), (novel * 0.7**2).tanh()])
    torch.testing.assert_close(zero_shot(head, *seen, 0.9 * torch.stack([cat, dog]))[0], expected)
    torch.testing.assert_close(zero_shot(head[:, 1:], *seen, dog[None])[0, 0], novel.tanh())


def test_a_whole_thing_beats_its_parts_even_at_the_edge_of_its_image():
    opinions = torch.zeros(2, 2, 12, 12)
    opinions[0, 0, 3:9, 3:9] = opinions[1, 1, :, :6] = 1
    opinions[1, 1, :, 7:] = 1  # in the padding, beyond the second image
    regions = torch.tensor([[0.0, 96, 96, 288, 288], [0, 160, 160, 224, 224], [1, 0, 0, 192, 384]])
    found = measure_wholeness(opinions, regions, torch.tensor([[384, 384], [192, 384]]))
    whole, quarter = (1 / 0.3) ** 0.7, (0.25 / 0.3) ** 0.7
    torch.testing.assert_close(found, torch.tensor([[whole, 0], [quarter, 0], [0, whole]]), rtol=0.05, atol=0)


def test_a_box_nested_with_a_better_one_scores_less():
    boxes = torch.tensor([[0.0, 0, 100, 100], [10, 10, 30, 30], [90, 90, 130, 130], [50, 50, 70, 70]])
    scores = torch.tensor([[0.9, 0], [0.8, 0], [0.7, 0], [0, 0.6]])
    found = build_model(open_recipe("frozen_clip"), WIDTH)._suppress(boxes, scores, 9)
    assert found.scores.tolist() == pytest.approx([0.9, 0.7, 0.6, 0.56])
    assert found.boxes.equal(boxes[[0, 2, 3, 1]]) and found.queries.tolist() == [0, 0, 1, 0]
