"""How often each kind of question agrees with people. It needs the labelled sets, so `make bench` omits it:

python -m benchmarks.descriptions --data DATA [--set captioner=...]
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from benchmarks.own_crop import Item
from ovd_corpus.fast_paths import FastPaths
from ovd_corpus.hardware import default_device
from ovd_manifests.settings import resolve
from ovd_pipeline.captioning.files import captioner_reference
from ovd_pipeline.captioning.interface import Crop, Texts
from ovd_pipeline.captioning.loading import load_writer
from ovd_pipeline.captioning.questions import CLOTHES, COLOUR, MATERIAL, POSTURE, Question
from ovd_pipeline.captioning.settings import CaptionSettings

PATTERN = Question(
    ask="What pattern does the {name} have?",
    answer="The {name} has a",
    choices=["plain/solid", "striped", "floral", "dotted/polka", "checkered/plaid", "woven", "perforated"],
    never=["people", "animals", "food"],
)
KINDS = {"colour": COLOUR, "material": MATERIAL, "pattern": PATTERN, "clothes": CLOTHES, "posture": POSTURE}
FG_OVD_NAMES = re.compile(
    r"\b(trash can|tissue paper|laptop|television|telephone|table|vase|shoe|helmet|hat|belt|napkin|sweater"
    r"|bench|bottle|lamp|dog|pillow|pen|bag|clock|bicycle|handbag|crate|knife|tray|cup|chair|scarf|bowl"
    r"|bucket|towel|scissors|blender|mug|basket|plate|book|glass(?= made))\b"
)
FG_OVD_PARTS = "handles?|base|shade|seat|back|legs|lid|cap|rim|strap|blade|keyboard|outsole|label|pom pom"
SOME_COLOURS = rf"(?:(?:{'|'.join(COLOUR.spellings())}),? (?:and )?)+"
MOST_FROM_CAPTIONS = 40
BATCH = 16


class Labelled(NamedTuple):
    item: Item
    said: str  # people's words, among which a question's choices are looked for
    tolerated: str = ""  # words that only some of them used


def described(data: Path, name: str) -> Iterator[tuple[Item, str, list[str]]]:
    """A file in FG-OVD's format: each object, as yet unnamed, with its true text and its false ones."""
    file = json.loads((data / "described" / name).read_bytes())
    texts = {each["id"]: each["name"] for each in file["categories"]}
    paths = {each["id"]: data / "described" / "images" / each["file_name"] for each in file["images"]}
    for box in file["annotations"]:
        item = Item(str(box["id"]), "", paths[box["image_id"]], tuple(box["bbox"]))
        yield item, texts[box["category_id"]], [texts[each] for each in box["neg_category_ids"]]


def colours(data: Path) -> Iterator[Labelled]:
    for item, text, negatives in described(data, "colours.json"):
        colour, _, name = text.partition(" ")
        denied = {COLOUR.spellings()[each.split()[0]] for each in negatives}
        yield Labelled(item._replace(name=name), colour, " ".join(set(COLOUR.spellings().values()) - denied))


def fg_ovd(data: Path) -> Iterator[Labelled]:
    for item, text, _ in described(data, "fg_ovd_easy.json"):
        if name := FG_OVD_NAMES.search(text):
            yield Labelled(item._replace(name=name[0]), text)


def parts(data: Path) -> Iterator[Labelled]:
    """Each object's first part that has a colour, named as in "knife's handle". The crop is the object's."""
    pattern = rf"\b({SOME_COLOURS})(?:(?:{'|'.join(MATERIAL.spellings())}) )?({FG_OVD_PARTS})\b"
    for item, text, _ in fg_ovd(data):
        if part := re.search(pattern, text):
            yield Labelled(item._replace(name=f"{item.name}'s {part[2]}"), part[1])


def visual_genome(data: Path) -> Iterator[Labelled]:
    for folder in (data / "vg", data / "vg" / "gqa_converted"):
        for image in json.loads((folder / "attributes.json").read_bytes()):
            for path in folder.glob(f"VG_100K*/{image['image_id']}.jpg"):
                for box in image["attributes"]:
                    item = Item(str(box["object_id"]), box["names"][0], path, tuple(box[k] for k in "xywh"))
                    yield Labelled(item, " ".join(box.get("attributes", [])))


def lone_people(data: Path, pattern: str, least: int) -> Iterator[Labelled]:
    """Each image's only person, if COCO's captions match the pattern `least` times."""

    def read(kind: str) -> Any:
        return json.loads((data / "coco" / "annotations" / f"{kind}_train2017.json").read_bytes())

    instances = read("instances")
    person = next(each["id"] for each in instances["categories"] if each["name"] == "person")
    people = defaultdict(list)
    for box in instances["annotations"]:
        if box["category_id"] == person:
            people[box["image_id"]].append(box)
    words = defaultdict(list)
    for each in read("captions")["annotations"]:
        words[each["image_id"]] += re.findall(pattern, each["caption"].lower())
    for image in instances["images"]:
        if len(people[image["id"]]) == 1 and len(words[image["id"]]) >= least:
            box = people[image["id"]][0]
            path = data / "coco" / "train2017" / image["file_name"]
            yield Labelled(Item(str(box["id"]), "person", path, box["bbox"]), " ".join(words[image["id"]]))


def phrases_in(text: str, question: Question, name: str) -> set[str]:
    spellings = question.spellings()
    words = re.findall(r"\w+", text.lower())
    return {question.phrase_for(name, spellings[word]) for word in words if word in spellings}


def judge(labelled: Labelled, question: Question, texts: Texts) -> Counter[str]:
    name = labelled.item.name
    true = phrases_in(labelled.said, question, name)
    possible = phrases_in(" ".join(question.choices), question, name)
    given = possible.intersection(texts.descriptions)
    return Counter(
        objects=1,
        right=bool(given & true),
        wrong=bool(given - true - phrases_in(labelled.tolerated, question, name)),
        denied=not true.isdisjoint(texts.negatives),
        negatives=len(possible.intersection(texts.negatives)),
    )


def main(
    data: Path = Path("data"),
    overrides: Annotated[list[str] | None, typer.Option("--set")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A set's name; repeatable.")] = None,
) -> None:
    clothes = rf"\b({SOME_COLOURS})(?:t-)?(?:shirt|jacket|top|sweater|dress|coat|jersey)\b"
    posture = rf"\b(?:man|woman|person|boy|girl|child) (?:is )?({'|'.join(POSTURE.spellings())})\b"
    sets = {
        "colours": (colours(data), ["colour"]),
        "fg_ovd": (fg_ovd(data), ["colour", "material", "pattern"]),
        "parts": (parts(data), ["colour"]),
        "vg": (visual_genome(data), ["colour", "material"]),
        "clothes": (islice(lone_people(data, clothes, 1), MOST_FROM_CAPTIONS), ["clothes"]),
        "posture": (islice(lone_people(data, posture, 2), MOST_FROM_CAPTIONS), ["posture"]),
    }
    settings = resolve(CaptionSettings, {"captions_per_object": 0}, overrides, "descriptions")
    print("| Labels | Question | Objects | Right | Wrong | Denied | Negatives each |")
    for title in only or sets:
        objects, kinds = sets[title]
        own = msgspec.structs.replace(settings, questions=tuple(KINDS[kind] for kind in kinds))
        for kind, counts in score(list(objects), kinds, own).items():
            total = counts["objects"]
            shares = " | ".join(f"{counts[key] / total:.0%}" for key in ("right", "wrong", "denied"))
            print(
                f"| {title} | {kind} | {total} | {shares} | {counts['negatives'] / total:.1f} |", flush=True
            )


def score(objects: list[Labelled], kinds: list[str], settings: CaptionSettings) -> dict[str, Counter[str]]:
    """An object counts for a question that suits its name if people gave one of the choices."""

    def kinds_for(each: Labelled) -> list[str]:
        suited = (kind for kind in kinds if KINDS[kind].suits(each.item.name))
        return [kind for kind in suited if phrases_in(each.said, KINDS[kind], each.item.name)]

    writer = load_writer(captioner_reference(settings.captioner), settings, default_device(), FastPaths())
    objects = list(filter(kinds_for, objects))
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for start in range(0, len(objects), BATCH):
        batch = objects[start : start + BATCH]
        crops = [
            Crop(item.key, item.name, writer.prepare(item.crop(settings.margin)), area=item.area)
            for item, *_ in batch
        ]
        asked = [crop for crop in crops if writer.has_work(crop)]
        written = dict(zip((crop.key for crop in asked), writer.write(asked), strict=True))
        for each in batch:
            for kind in kinds_for(each):
                counts[kind].update(judge(each, KINDS[kind], written.get(each.item.key, Texts([], [], []))))
    return counts


if __name__ == "__main__":
    typer.run(main)
