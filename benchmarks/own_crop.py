"""Real objects in groups of one class, and how well captions tell the members of a group apart."""

import json
import random
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ovd_corpus.image_encoder import ImageEncoder
from ovd_corpus.text_encoder import TextEncoder
from ovd_pipeline.datasets.geometry import crop_with_margin

GROUP = 8
MIN_SIDE = 32  # pixels; smaller crops show too little for any caption to be judged by
JUDGE = "hf-hub:timm/vit_base_patch16_clip_224.openai"


class Item(NamedTuple):
    key: str
    name: str
    path: Path
    box: tuple[float, float, float, float]

    @property
    def area(self) -> float:
        return self.box[2] * self.box[3]

    def crop(self, margin: float = 0.2) -> Image.Image:
        return crop_with_margin(Image.open(self.path).convert("RGB"), self.box, margin)


def choose_items(data: Path, groups: int | None, split: str = "train2017", size: int = GROUP) -> list[Item]:
    """Seeded groups of eight objects of one class from eight images, with the classes taking turns."""
    file = json.loads((data / "coco" / "annotations" / f"instances_{split}.json").read_bytes())
    names = {category["id"]: category["name"] for category in file["categories"]}
    paths = {image["id"]: data / "coco" / split / image["file_name"] for image in file["images"]}
    generator = random.Random(0)
    by_class = defaultdict(dict)
    for box in generator.sample(file["annotations"], len(file["annotations"])):
        if not box["iscrowd"] and min(box["bbox"][2:]) >= MIN_SIDE:
            item = Item(str(box["id"]), names[box["category_id"]], paths[box["image_id"]], tuple(box["bbox"]))
            by_class[item.name].setdefault(item.path, item)
    classes = generator.sample(sorted(by_class), len(by_class))
    grouped = [list(zip(*[iter(by_class[name].values())] * size, strict=False)) for name in classes]
    chosen = [group for turn in zip_longest(*grouped) for group in turn if group][:groups]
    return [item for group in chosen for item in group]


def write_items(items: list[Item], folder: Path) -> Path:
    """The items, in order, as a COCO-style file."""
    content = {
        "images": [{"id": at, "file_name": item.path.name} for at, item in enumerate(items)],
        "categories": [{"id": name, "name": name} for name in sorted({item.name for item in items})],
        "annotations": [
            {"id": item.key, "image_id": at, "category_id": item.name, "bbox": item.box}
            for at, item in enumerate(items)
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "boxes.json").write_text(json.dumps(content))
    return folder / "boxes.json"


class Judge:
    """A CLIP that no captioner or selection uses. It sees every crop with the usual margin."""

    def __init__(self, items: list[Item]) -> None:
        images = ImageEncoder(JUDGE)
        self.texts = TextEncoder.load(JUDGE)
        self.crops = images.encode([images.prepare(item.crop()) for item in items])

    def scores(self, captions: list[list[str]]) -> np.ndarray:
        """For each object, the share of its captions that fit its crop best of the eight."""
        shares = []
        for index, rows in enumerate(self.texts.encode_groups(captions)):
            group = self.crops[index - index % GROUP :][:GROUP]
            shares.append(np.sum((rows @ group.T).argmax(axis=1) == index % GROUP) / max(1, len(rows)))
        return np.array(shares)
