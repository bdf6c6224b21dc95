import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from ovd_manifests.errors import UserError
from ovd_manifests.images import decode_image, decode_upright
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.shards import Sample, read_shard, write_shard
from ovd_manifests.store import Store
from tests.pipeline.helpers import image_bytes, picture


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_pillows(kind, orientation):
    data = image_bytes(picture(), kind, orientation)
    pixels, applied = decode_upright(data)
    np.testing.assert_array_equal(pixels, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(pixels, decode_image(data, applied))


def test_deep_grey_and_transparency():
    grey = Image.fromarray(np.full((2, 2), 0x8000, np.uint16))
    assert decode_image(image_bytes(grey, "PNG"), 1).getpixel((0, 0)) == (128, 128, 128)
    assert decode_image(image_bytes(Image.new("RGBA", (2, 2)), "PNG"), 1).getpixel((0, 0)) == (255, 255, 255)


def test_a_shard_round_trips_and_no_cut_goes_unnoticed(tmp_path):
    item = ObjectRecord(
        "0", ["é"], [0], (1, 2, 3, 4), 5, True, True, {"counts": "ab", "size": [4, 4]}, ["é b"]
    )
    record = ImageRecord("a.b", "a.jpg", 64, 48, [item], 6, "7", [1], [2], ["c"], [3])
    sample, buffer = Sample(image_bytes(picture(), "PNG"), record, np.eye(2, dtype=np.float16)), io.BytesIO()
    write_shard(buffer, 0, [sample, sample])
    store, data = Store(tmp_path), buffer.getvalue()
    store.write("whole.tar", data)
    _, read = read_shard(store, "whole.tar", 2)
    assert read[:2] == sample[:2] and np.array_equal(read.embeddings, sample.embeddings)
    for size in range(0, len(data.rstrip(b"\0")), 256):
        store.write("cut.tar", data[:size])
        with pytest.raises(UserError, match=r"cut\.tar is truncated"):
            list(read_shard(store, "cut.tar", 2))
