import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ovd_trainer.data.views import close_up, plain_view, random_view
from ovd_trainer.recipe import AugmentSettings

SMALL = [AugmentSettings(short_sides=(96, 128), max_side=200), AugmentSettings(max_side=128, jitter=(0.3, 2))]


@given(st.integers(60, 200), st.integers(60, 200), st.sampled_from(SMALL), st.integers())
def test_boxes_follow_the_pixels(width, height, settings, seed):
    rng = random.Random(seed)
    x, y, image = rng.randrange(width - 30), rng.randrange(height - 30), Image.new("RGB", (width, height))
    image.paste("white", (x, y, x + 30, y + 25))
    view = random_view(width, height, settings, rng)
    (box,), white = view.move_boxes(np.array([[x, y, 30, 25]])), view.render(image)[..., 0] > 127
    if white.any():
        rows, columns = np.nonzero(white)
        assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=3)
    else:
        assert min(box[2:] - box[:2]) < 3


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([None, (0.1, 2.0)]), st.integers())
def test_any_image_gets_a_view_within_it_and_the_limits(width, height, jitter, seed):
    view = random_view(width, height, AugmentSettings(jitter=jitter), random.Random(seed))
    left, top, right, bottom = view.region
    assert 0 <= left < right <= width and 0 <= top < bottom <= height
    assert min(view.size) >= 1 and max(view.size) <= 1333


@given(st.integers(1, 5000), st.integers(1, 5000), st.randoms(use_true_random=False))
def test_a_close_up_holds_its_whole_object(width, height, rng):
    (x, right), (y, bottom) = (sorted(rng.sample(range(side + 1), 2)) for side in (width, height))
    view = close_up(width, height, (x, y, right - x, bottom - y), AugmentSettings(), rng)
    assert np.all(np.diff([(0, 0), view.region[:2], (x, y), (right, bottom), view.region[2:]], axis=0) >= 0)
    assert view.region[2] <= width and view.region[3] <= height and min(view.size) >= 1
    assert view.region[2] - view.region[0] <= max(3 * (right - x), 3 * (bottom - y), 0.3 * width) + 2


def test_the_default_is_deformable_detrs_augmentation():
    views = [random_view(640, 480, AugmentSettings(), random.Random(seed)) for seed in range(1000)]
    assert {min(view.size) for view in views} == set(range(480, 801, 32))
    assert np.mean([view.flip for view in views]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([view.region != (0, 0, 640, 480) for view in views]) == pytest.approx(0.5, abs=0.05)
    assert plain_view(640, 480, 800, 1333).size == (1067, 800)
    assert plain_view(300, 900, 800, 1333).size == (444, 1333)
