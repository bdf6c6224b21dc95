"""Visual Genome's region descriptions, attributes and relationships, as boxes with a style and a phrase."""

import posixpath
from collections.abc import Iterator

import msgspec

from ovd_manifests.errors import UserError
from ovd_manifests.records import Box, ImageRecord, ObjectRecord
from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats.visual_genome import Keyed, decode_record, read_image_data
from ovd_pipeline.datasets.source import read_json

FILES = ("region_descriptions.json", "attributes.json", "relationships.json")


class _Thing(msgspec.Struct, gc=False):
    x: float
    y: float
    w: float
    h: float
    name: str = ""
    names: list[str] = []
    object_names: list[str] = []  # version 1.0
    attributes: list[str] = []

    def label(self) -> str:
        return self.name or next(iter(self.names + self.object_names), "")


class _Region(msgspec.Struct, gc=False):
    x: float
    y: float
    width: float
    height: float
    phrase: str


class _Relationship(msgspec.Struct, gc=False):
    subject: _Thing
    predicate: str
    object: _Thing


class _Record(Keyed):
    regions: list[_Region] = []
    attributes: list[_Thing] = []
    relationships: list[_Relationship] = []

    def phrases(self) -> Iterator[tuple[str, Box, str]]:
        for region in self.regions:
            yield "region", (region.x, region.y, region.width, region.height), region.phrase
        for thing in (thing for thing in self.attributes if thing.attributes):
            yield "attribute", _enclosing(thing), f"{thing.label()} is {' and '.join(thing.attributes)}"
        for link in self.relationships:
            text = f"{link.subject.label()} {link.predicate} {link.object.label()}"
            yield "relation", _enclosing(link.subject, link.object), text


def read_vg_phrases(folder: str, needs_coco_ids: bool) -> Iterator[ImageRecord]:
    """Each object's one name is its style."""
    paths = [path for name in FILES if Store(path := posixpath.join(folder, name)).exists()]
    if not paths:
        raise UserError(f"{folder} has none of Visual Genome's {', '.join(FILES)}")
    images = read_image_data(folder, needs_coco_ids)
    found: dict[str, list[tuple[msgspec.Raw, str]]] = {key: [] for key in images}
    for path in paths:
        for number, raw in enumerate(read_json(path, list[msgspec.Raw]), 1):
            where = f"{path}, record {number}"
            found[decode_record(raw, Keyed, images, where).key()].append((raw, where))
    for key, raws in found.items():
        phrases = (
            phrase for raw, where in raws for phrase in decode_record(raw, _Record, images, where).phrases()
        )
        objects = [
            ObjectRecord(str(n), [style], [], box, captions=[text])
            for n, (style, box, text) in enumerate(phrases)
        ]
        yield msgspec.structs.replace(images[key], objects=objects)


def _enclosing(*things: _Thing) -> Box:
    left, top = min(thing.x for thing in things), min(thing.y for thing in things)
    return left, top, max(t.x + t.w for t in things) - left, max(t.y + t.h for t in things) - top
