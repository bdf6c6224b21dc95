"""Boxes against pixels: images that were resized after labelling, and EXIF orientation."""

import numpy as np
import pytest
from pycocotools import mask as reference

from ovd_manifests.errors import UserError
from tests.pipeline.helpers import boxes, image_bytes, picture, read, reasons, write

CENTRAL, LOW, RIGHT = [2, 2, 9, 9], [2, 52, 9, 9], [52, 2, 9, 9]
STORED, TURNED = (64, 48), (48, 64)


def dataset(folder, *images, **more):
    """Each image is its declared size, its annotation or box, and its EXIF orientation. Files are 64x48."""
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cup"}], **more}
    for number, (size, item, orientation) in enumerate(images):
        write(folder / f"{number}.jpg", image_bytes(picture(), orientation=orientation))
        content["images"].append(
            {"id": number, "file_name": f"{number}.jpg", "width": size[0], "height": size[1]}
        )
        item = item if isinstance(item, dict) else {"bbox": item}
        content["annotations"].append({"image_id": number, "category_id": 1, **item})
    return write(folder / "labels.json", content)


def orientations(*arguments):
    return [record.orientation for record in read(*arguments)[0]]


def test_boxes_areas_and_masks_follow_a_resized_image(tmp_path):
    pixels = np.zeros((96, 128), np.uint8, order="F")
    pixels[20:60, 80:120] = 1
    runs = {"size": [96, 128], "counts": reference.encode(pixels)["counts"].decode()}
    polygon = {"segmentation": [[80, 20, 120, 20, 120, 60]], "area": 800}
    records, _ = read(dataset(tmp_path, ((128, 96), polygon, 1), ((128, 96), {"segmentation": runs}, 1)))
    assert boxes(records) == [("cup", (40, 10, 20, 20))] * 2
    first, second = (record.objects[0] for record in records)
    assert (first.area, first.segmentation) == (200, [[40, 10, 60, 10, 60, 30]])
    assert np.array_equal(reference.decode(second.segmentation), pixels[::2, ::2])


def test_a_turned_photograph_may_be_resized_too(tmp_path):
    (record,), _ = read(dataset(tmp_path, ((96, 128), [20, 100, 40, 20], 6)))
    assert (record.orientation, boxes([record])) == (6, [("cup", (10, 50, 20, 10))])


def test_another_shape_is_refused_until_the_user_says_what_happened(tmp_path):
    path = dataset(tmp_path, ((128, 48), [20, 10, 40, 20], 1))
    with pytest.raises(UserError, match=r"(?s)0\.jpg is declared as 128x48, but is 64x48.*sizes=scale"):
        read(path)
    assert boxes(read(path, "sizes=scale")[0]) == [("cup", (10, 10, 20, 20))]
    assert boxes(read(path, "sizes=ignore")[0]) == [("cup", (20, 10, 40, 20))]


def test_one_image_of_another_shape_among_many_is_skipped(tmp_path):
    records, skips = read(dataset(tmp_path, ((128, 48), CENTRAL, 1), *[(STORED, CENTRAL, 1)] * 60))
    assert len(records) == 60 and "another shape" in reasons(skips)["0", None]


@pytest.mark.parametrize("declared", [(32, 24), TURNED])
def test_boxes_can_show_that_the_declared_sizes_are_wrong(tmp_path, declared):
    records, _ = read(dataset(tmp_path, (declared, RIGHT, 1), (declared, CENTRAL, 1)))
    assert boxes(records) == [("cup", tuple(RIGHT)), ("cup", tuple(CENTRAL))]


def test_boxes_that_were_shrunk_with_their_images_are_not_shrunk_again(tmp_path):
    with pytest.raises(UserError, match="sizes=ignore"):
        read(dataset(tmp_path, *[((640, 480), RIGHT, 1)] * 20))


def test_corners_that_pass_for_sizes_are_refused(tmp_path):
    with pytest.raises(UserError, match="5 of 5 boxes looked at lie largely outside"):
        read(dataset(tmp_path, *[(STORED, [30, 20, 60, 40], 1)] * 5))


def test_one_photograph_tells_how_the_others_were_labelled(tmp_path):
    others = (STORED, CENTRAL, 6), (STORED, CENTRAL, 3)
    assert orientations(dataset(tmp_path / "applied", (STORED, LOW, 8), *others)) == [8, 6, 3]
    assert orientations(dataset(tmp_path / "ignored", (STORED, RIGHT, 8), *others)) == [1, 1, 1]
    assert orientations(dataset(tmp_path / "tool", *others, info={"contributor": "Label Studio"})) == [6, 3]


def test_evidence_both_ways_is_refused_only_if_it_leaves_a_doubt(tmp_path):
    certain = (TURNED, CENTRAL, 6), (STORED, RIGHT, 6)
    assert orientations(dataset(tmp_path / "certain", *certain)) == [6, 1]
    path = dataset(tmp_path / "doubt", *certain, (STORED, CENTRAL, 6))
    with pytest.raises(UserError, match=r"EXIF.*0\.jpg.*leaves 1 in doubt"):
        read(path)
    assert orientations(path, "exif=declared") == [6, 1, 1]
