"""Random datasets, written in each format and layout, read back with the same boxes and splits."""

import random

import pytest

from tests.pipeline.export_writers import LABELS, WRITERS, Photo
from tests.pipeline.helpers import read

# Splits draw on the same names, and folders repeat them, as cameras do.
STEMS = ["0001", "a", "a.rf.1", "été 2", "IMG_7", "clip1/frame", "clip2/frame", "clip2/a"]


def random_splits(seed):
    generator = random.Random(seed)
    widths = iter(generator.sample(range(40, 90), 12))

    def random_photo(stem, least):
        size, objects = (next(widths), generator.randint(40, 90)), []
        for _ in range(generator.randint(least, 3)):
            (left, right), (top, bottom) = (
                sorted(generator.sample(range(0, side + 1, 2), 2)) for side in size
            )
            objects.append((generator.choice(LABELS), (left, top, right - left, bottom - top)))
        return Photo(stem, size, objects)

    chosen = {split: generator.sample(STEMS, generator.randint(1, 6)) for split in ("train", "val")}
    return {
        split: [random_photo(stem, least=int(not at)) for at, stem in enumerate(stems)]
        for split, stems in chosen.items()
    }


@pytest.mark.parametrize("layout", WRITERS)
def test_boxes_and_splits_come_back(tmp_path, layout):
    for seed in range(6):
        splits, root = random_splits(f"{layout} {seed}"), tmp_path / str(seed) / "set"
        dataset = WRITERS[layout](root, splits) or root
        for split, photos in splits.items():
            records, skips = read(dataset, split=None if split == "train" else split)
            found = [
                (
                    (each.width, each.height),
                    [(o.names[0], tuple(round(v, 2) for v in o.bbox)) for o in each.objects],
                )
                for each in records
            ]
            assert (sorted(found), skips) == (sorted(photo[1:] for photo in photos), []), (seed, split)
