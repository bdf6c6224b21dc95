from itertools import combinations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageColor
from skimage.color import deltaE_ciede2000, rgb2lab

from ovd_manifests.drawing import MOST_HIDDEN, PALETTE, choose_colours, draw_boxes

GREY = (128, 128, 128)


def test_thirty_names_get_colours_that_can_be_told_apart():
    names = [f"thing {number}" for number in range(80)]
    for known in ((), names):
        colours = choose_colours(names[::-2][:30], known).values()
        lab = rgb2lab(np.array([list(map(ImageColor.getrgb, colours))]) / 255)[0]
        assert min(deltaE_ciede2000(*pair) for pair in combinations(lab, 2)) > 15


def test_a_name_keeps_its_colour_from_picture_to_picture():
    names = ["cat", "dog", "cup"]
    assert choose_colours(["dog"], names)["dog"] == choose_colours(names, names)["dog"] == PALETTE[1]


def test_tags_do_not_hide_thirty_small_objects():
    boxes = [(200 + 34 * (number % 6), 150 + 34 * (number // 6), 30, 30) for number in range(30)]
    names = [f"a rather long name {number % 5}" for number in range(30)]
    pixels = np.asarray(draw_boxes(Image.new("RGB", (640, 480), GREY), boxes, names, [0.5] * 30))
    is_painted = (pixels != GREY).any(axis=-1)
    for x, y, width, height in boxes:
        assert is_painted[y + 2 : y + height - 1, x + 2 : x + width - 1].mean() <= MOST_HIDDEN
    legend = {tuple(each) for each in pixels[:100, :200].reshape(-1, 3).tolist()}
    assert set(map(ImageColor.getrgb, choose_colours(names).values())) <= legend


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    objects=st.lists(st.tuples(st.tuples(*[st.floats(-50, 300)] * 4), st.text(max_size=60)), max_size=8),
)
def test_any_boxes_and_names_can_be_drawn(size, objects):
    image = Image.new("RGB", size, GREY)
    picture = draw_boxes(image, [box for box, _ in objects], [name for _, name in objects])
    assert picture.size == size and (np.asarray(image) == GREY).all()
