"""CVAT's own XML: shapes on images, or tracks through a video's frames."""

import posixpath
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from ovd_manifests.errors import UserError
from ovd_manifests.records import Box, ImageRecord, ObjectRecord
from ovd_manifests.skipped import Skip
from ovd_pipeline.datasets.geometry import enclose_ellipse, enclose_points, enclose_tilted
from ovd_pipeline.datasets.source import NOT_A_REGION, Source, collect_classes, parse_number, read_xml
from ovd_pipeline.datasets.splits import choose_split, coco_split

_NO_REGION = ("points", "polyline", "skeleton")
Frames = Iterator[tuple[ImageRecord, list[Element]]]  # each image, still without objects, and its shapes


def read_cvat(path: str, split: str | None) -> Source:
    root = read_xml(path)
    split_from = posixpath.basename(path)
    by_subset: dict[str, list[Element]] = {}
    for element in root.findall("image") + root.findall("track"):
        by_subset.setdefault(element.get("subset") or coco_split(path), []).append(element)
    if not by_subset:
        raise UserError(f"{path} has no <image> or <track>: export it as 'CVAT for images'")
    split = choose_split(by_subset, split, path)
    tracks = [element for element in by_subset[split] if element.tag == "track"]
    frames = _video_frames(root, tracks, path) if tracks else _still_images(by_subset[split], path)
    images: list[ImageRecord] = []
    left_out: list[Skip] = []
    for image, shapes in frames:
        images.append(image)
        for number, shape in enumerate(shapes, 1):
            object_id = f"{image.id}-{number}"
            label = shape.get("label", "")
            if shape.tag in _NO_REGION:
                left_out.append(Skip(image.id, object_id, NOT_A_REGION, label))
            else:
                box = _box(shape, f"{path}, {image.file_name}, <{shape.tag}>")
                image.objects.append(ObjectRecord(object_id, [label], [], box))
    labels = [
        label.findtext("name", "")
        for label in root.findall("meta//labels/label")
        if label.findtext("type") not in ("tag", *_NO_REGION)
    ]
    classes = collect_classes(images, labels)
    return Source(iter(images), classes, tuple(left_out), split=split, split_from=split_from)


def _still_images(elements: list[Element], path: str) -> Frames:
    for element in elements:
        name = element.get("name", "")
        size = _size(element.get("width"), element.get("height"), f"{path}, {name}")
        yield ImageRecord(name, name, *size, []), [shape for shape in element if shape.tag != "tag"]


def _video_frames(root: Element, tracks: list[Element], path: str) -> Frames:
    """The export has each track's shape in every frame, and names frames by their number."""
    if len({track.get("task_id") for track in tracks}) > 1:
        raise UserError(f"{path} has tracks of several videos: export it as 'CVAT for images'")
    sides = [root.findtext(f"meta//original_size/{side}") for side in ("width", "height")]
    size = _size(sides[0], sides[1], path)
    frames: dict[int, list[Element]] = {}
    for track in tracks:
        for shape in track:
            shape.set("label", track.get("label", ""))
            if shape.get("outside") != "1":
                frames.setdefault(int(parse_number(shape.get("frame"), path)), []).append(shape)
    for number, shapes in sorted(frames.items()):
        name = f"frame_{number:06d}"
        yield ImageRecord(name, f"{name}.png", *size, []), shapes


def _size(width: str | None, height: str | None, where: str) -> tuple[int, int]:
    return round(parse_number(width or "0", where)), round(parse_number(height or "0", where))


def _box(shape: Element, where: str) -> Box:
    def numbers(*keys: str) -> list[float]:
        return [parse_number(shape.get(key), f"{where}, {key}") for key in keys]

    degrees = parse_number(shape.get("rotation", "0"), where)
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return enclose_tilted(enclose_points([(left, top), (right, bottom)]), degrees)
    if shape.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        return enclose_ellipse((x, y), (across, down), degrees)
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, width, height
    if shape.tag == "polygon":
        pairs = [pair.partition(",") for pair in shape.get("points", "").split(";")]
        return enclose_points([(parse_number(x, where), parse_number(y, where)) for x, _, y in pairs])
    raise UserError(f"{where} is a shape that is not understood: export boxes, polygons or masks")
