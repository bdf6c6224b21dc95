import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from ovd_manifests.errors import UserError
from ovd_manifests.images import decode_image, decode_upright, read_header, storable, upright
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
    np.testing.assert_array_equal(pixels, upright(Image.open(io.BytesIO(data))))
    size = read_header(io.BytesIO(data)).size
    assert pixels.size == (size[::-1] if applied > 4 else size)


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ((RAMP << 4).astype(np.uint16), "PNG"),
        ((RAMP << 8).astype(np.uint16), "PNG"),
        ((RAMP * 2 + 29_000).astype(np.uint16), "TIFF"),
        ((RAMP / 255).astype(np.float32), "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        ((RAMP * 9 - 1000).astype(np.int32), "TIFF"),
    ],
)
def test_a_deep_grey_picture_shows_its_whole_ramp(values, kind):
    data = image_bytes(Image.fromarray(values), kind)
    for pixels in (decode_image(storable(data), 1), upright(Image.open(io.BytesIO(data)))):
        np.testing.assert_allclose(np.asarray(pixels)[..., 0], RAMP, atol=1)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("shift", [4, 8])
def test_deep_colour_keeps_its_colours(shift, compression):
    colours, buffer = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=2), io.BytesIO()
    tifffile.imwrite(buffer, (colours << shift).astype(np.uint16), photometric="rgb", compression=compression)
    np.testing.assert_array_equal(decode_upright(buffer.getvalue())[0], colours)


@pytest.mark.parametrize("kind", ["AVIF", "JPEG2000", "PPM"])
def test_other_formats_are_stored_as_they_are(kind):
    data = image_bytes(Image.new("RGB", (32, 24), (200, 40, 90)), kind)
    assert storable(data) == data
    assert decode_image(data, 1).getpixel((9, 9)) == pytest.approx((200, 40, 90), abs=4)


def test_deep_grey_in_released_shards_and_transparency():
    grey = Image.fromarray(np.full((2, 2), 0x0800, np.uint16))
    assert decode_image(image_bytes(grey, "PNG"), 1).getpixel((0, 0)) == (8, 8, 8)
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
