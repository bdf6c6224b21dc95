"""FG-OVD's format: COCO JSON whose categories are texts, with false texts for each object."""

import pytest

from ovd_manifests.classes import read_classes
from ovd_manifests.errors import UserError
from ovd_manifests.shards import read_shard
from ovd_manifests.store import Store
from tests.pipeline.helpers import coco, run, write_coco

TEXTS = ["", "A red  mug. ", "A blue_green mug.", "A mug of glass."]


def described(negatives):
    content = coco(images=1, objects=1, names=TEXTS)
    content["annotations"][0] |= {"category_id": 1, "neg_category_ids": negatives}
    return content


def test_texts_and_their_negatives_reach_the_shards_as_written(tmp_path, tiny):
    out = Store(tmp_path / "out")
    manifest = run(write_coco(tmp_path / "in", described([3, 2])), out.url, tiny, with_captions=False)
    ((_, record, _),) = read_shard(out, "shards/000000.tar", 1)
    (item,), texts = record.objects, [each.name for each in read_classes(out)]
    assert manifest.benchmark == "fg_ovd" and texts == TEXTS[1:]
    assert [texts[row] for row in item.classes + item.negative_classes] == [TEXTS[1], TEXTS[3], TEXTS[2]]


def test_a_negative_that_is_no_category_stops_the_run(tmp_path, tiny):
    with pytest.raises(UserError, match="neg_category_ids of annotation 0"):
        run(write_coco(tmp_path / "in", described([2, 9])), tmp_path / "out", tiny, with_captions=False)
