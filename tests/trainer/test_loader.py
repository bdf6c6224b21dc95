import io
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_trainer.data.labels import Labeller
from ovd_trainer.data.loader import Position, plan_position
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.streams import Cursor, Layout, Streams
from tests.trainer.samples import (
    COLOURS,
    CPU,
    NAMES,
    open_loader,
    paint,
    random_records,
    tiny_recipe,
    write_shards,
)


def contents(loaded):
    keys = [labels.keys.tolist() for labels in loaded.batch.labels]
    return loaded.number, loaded.batch.images.pixels.numpy().tobytes(), loaded.batch.boxes.tolist(), keys


def read(shards, recipe, steps, **options):
    return [each for step in islice(open_loader(shards, recipe, **options), steps) for each in step]


def stream_visits(shards, recipe, layout, stream, batches, cursor=Cursor()):  # noqa: B008
    streams = Streams(shards, recipe, Labeller(shards, recipe.labels, 0), layout)
    with ThreadPoolExecutor(1) as reader:
        return list(islice(streams.batches(stream, cursor, reader), batches))


@settings(max_examples=15)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=4).filter(sum), st.integers(1, 9))
def test_each_image_is_read_once_an_epoch_however_uneven_the_shards(tmp_path_factory, sizes, streams):
    images = sum(sizes)
    shards = write_shards(tmp_path_factory.mktemp("uneven"), random_records(images), sizes)
    run = -(-images // streams)
    read = [
        stream_visits(shards, tiny_recipe(), Layout(streams, 1), each, run * images)
        for each in range(streams)
    ]
    counts = Counter(visit.record.id for batches in read for (visit,), _ in batches)
    assert counts == {str(number + 1): run * streams for number in range(images)}


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0), (4, 0)])
def test_ranks_and_workers_share_out_the_same_batches(shards, ranks, workers):
    alone = read(shards, tiny_recipe("batch=10"), 3)
    recipe = tiny_recipe("batch=10", f"run.workers={workers}")
    shared = [
        each
        for rank in range(ranks)
        for each in read(shards, recipe, 3, ranks=CPU._replace(rank=rank, size=ranks))
    ]
    assert sorted(map(contents, shared)) == list(map(contents, alone))


def test_a_stream_resumes_from_any_cursor(shards):
    recipe, layout = tiny_recipe("data.repeat_threshold=1"), Layout(2, 2)
    whole = stream_visits(shards, recipe, layout, 1, 24)
    assert any(cursor.repeat for _, cursor in whole) and any(cursor.batches > 1 for _, cursor in whole)
    for number, (_, cursor) in enumerate(whole[:20]):
        resumed = stream_visits(shards, recipe, layout, 1, 4, cursor)
        for (visits, _), (expected, _) in zip(resumed, whole[number + 1 :], strict=False):
            assert [(v.record.id, v.view) for v in visits] == [(v.record.id, v.view) for v in expected]


def test_other_hardware_follows_the_position_or_starts_a_new_epoch():
    saved, recipe = Position(Layout(8, 2), [Cursor(30)] * 8), tiny_recipe("batch=12")
    assert plan_position(recipe, CPU._replace(size=4), 100, saved) is saved
    assert plan_position(recipe, CPU._replace(size=3), 100, saved).layout == (9, 2, 3)
    assert plan_position(recipe, CPU._replace(size=7), 100, saved).layout == (14, 1, 3)
    with pytest.raises(UserError, match="too few images for 13 ranks"):
        plan_position(recipe, CPU._replace(size=13), 100)


def test_images_with_rare_classes_are_repeated(tmp_path):
    records = [
        ImageRecord(str(n), "", 32, 32, [ObjectRecord("", [NAMES[n == 0]], [int(n == 0)], (1, 1, 9, 9))])
        for n in range(20)
    ]
    batches = stream_visits(
        write_shards(tmp_path, records), tiny_recipe("data.repeat_threshold=0.3125"), Layout(1, 1), 0, 1290
    )
    counts = Counter(visit.record.id for (visit,), _ in batches)
    assert counts.pop("0") / np.mean(list(counts.values())) == pytest.approx((0.3125 * 20) ** 0.5, abs=0.2)
    assert max(counts.values()) - min(counts.values()) <= 2


def test_each_box_frames_the_colour_that_its_label_names(shards):
    checked = 0
    for _, batch, _ in read(shards, tiny_recipe(), 10):
        assert all(side % 32 == 0 for side in batch.images.pixels.shape[1:3])
        for pixels, boxes, labels in zip(batch.images.pixels, batch.boxes, batch.labels, strict=True):
            for box, row in zip(boxes, labels.classes, strict=False):
                if min(box[2:] - box[:2]) > 6:
                    x, y = ((box[:2] + box[2:]) / 2).long()
                    assert pixels[y, x].tolist() == list(COLOURS[NAMES[row]])
                    checked += 1
    assert checked > 30


def test_crowds_are_not_trained_on_and_orientation_is_applied(tmp_path):
    objects = [
        ObjectRecord("1", ["red"], [0], (0, 0, 20, 20), crowd=True),
        ObjectRecord("2", ["blue"], [2], (40, 8, 20, 20)),
    ]
    record, turned = ImageRecord("1", "", 96, 64, objects, orientation=6), io.BytesIO()
    Image.open(io.BytesIO(paint(record))).transpose(Image.Transpose.ROTATE_90).save(turned, "PNG")
    recipe = tiny_recipe("batch=1", "augment={short_sides: [64], crop: 0, flip: 0}")
    ((_, batch, _),) = read(write_shards(tmp_path, [record], picture=lambda _: turned.getvalue()), recipe, 1)
    assert batch.boxes.tolist() == [[[40, 8, 60, 28]]] and batch.cropped_away == 0
    assert (batch.images.pixels[0, 8:28, 40:60] == torch.tensor(COLOURS["blue"])).all()


def test_shards_stream_from_another_file_system(shards):
    remote = write_shards("memory://trainer-tests/shards", random_records(11), [7, 1, 3])
    assert list(map(contents, read(remote, tiny_recipe(), 2))) == list(
        map(contents, read(shards, tiny_recipe(), 2))
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_a_truncated_shard_is_named_before_or_while_reading(tmp_path, workers):
    opened, path = write_shards(tmp_path, random_records(6), [3, 3]), tmp_path / "shards/000001.tar"
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(UserError, match=r"000001\.tar is truncated"):
        ShardSet(tmp_path)
    with pytest.raises(UserError, match=r"^\S+000001\.tar is truncated or damaged[^\n]*$"):
        read(opened, tiny_recipe(f"run.workers={workers}"), 10)


def test_a_newer_format_is_refused(tmp_path):
    write_shards(tmp_path, random_records(1))
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        ShardSet(tmp_path)


def test_close_ups_favour_rare_classes_and_leave_out_slivers(tmp_path):
    rare = ObjectRecord("rare", ["red"], [0], (10, 10, 20, 20))
    common = [ObjectRecord(str(n), ["blue"], [2], (250 + n, 150, 20, 20)) for n in range(10)]
    behind = ObjectRecord("behind", ["blue"], [2], (0, 0, 300, 200))
    shards = write_shards(tmp_path, [ImageRecord("1", "1.png", 300, 200, [rare, *common, behind])])
    visits = [
        each for (each,), _ in stream_visits(shards, tiny_recipe("augment.zoom=1"), Layout(1, 1), 0, 300)
    ]
    alone = [each for each in visits if each.objects == [0]]
    assert len(alone) / 300 == pytest.approx(1 / (1 + 11**0.3), abs=0.08)
    assert all(each.boxes[0, 2] - each.boxes[0, 0] >= 20 for each in alone)
