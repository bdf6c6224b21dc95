"""What every reader returns, and the pieces they share."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar
from xml.etree import ElementTree

import msgspec

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import Benchmark
from ovd_manifests.records import ImageRecord
from ovd_manifests.skipped import Skip
from ovd_manifests.store import Store
from ovd_pipeline.datasets.image_files import ImageFile

T = TypeVar("T")
Id = int | str | float
FindFile = Callable[[ImageRecord], ImageFile | str]  # the file, or the reason that there is none
NO_BOX = (0.0, 0.0, 0.0, 0.0)
NOT_A_REGION = "point, line or brush stroke"  # the reason to skip a shape that gives no box
EARLIER_ANNOTATION = "earlier annotation"  # of an image that was labelled twice
_NOT_A_NUMBER = re.compile(rb'("(?:[^"\\]|\\.)*+")|NaN|-?Infinity')  # strings are matched to be left alone
_XML_ENCODING = re.compile(rb"\s*<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]+)")


class Source(NamedTuple):
    """Records as read: each object has its source's labels as `names`, and nothing is checked yet."""

    images: Iterator[ImageRecord]
    classes: list[ClassRecord] | None  # None: any name is a class, and objects come without `classes`
    left_out: tuple[Skip, ...] = ()  # what the file holds besides those records
    benchmark: Benchmark | None = None  # if the file itself tells
    split: str = ""  # as the dataset spells it
    split_from: str = ""  # the files that say which images are in it, for the summary
    applies_exif: bool = False  # the tool that wrote it is known to show photographs upright
    find_file: FindFile | None = None  # None: by the record's file name


def id_text(value: Id) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def collect_classes(images: list[ImageRecord], listed: Iterable[str] = ()) -> list[ClassRecord]:
    """For a format whose objects carry their labels: the listed ones, then the others in sorted order."""
    used = sorted({item.names[0] for image in images for item in image.objects})
    rows = {label: row for row, label in enumerate(dict.fromkeys([*listed, *used]))}
    for image in images:
        for item in image.objects:
            item.classes = [rows[item.names[0]]]
    return [ClassRecord(str(row + 1), label, label) for label, row in rows.items()]


def read_text(path: str) -> str:
    return _decode(Store(path).read(""), "utf-8-sig", path)


def read_lines(path: str) -> list[str]:
    """Those that are not blank, without the spaces around them."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_xml(path: str) -> ElementTree.Element:
    data = _read_something(path)
    declared = _XML_ENCODING.match(data)
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    encoding = declared[1].decode() if declared else "utf-16" if is_utf16 else "utf-8-sig"
    try:
        return ElementTree.fromstring(_decode(data, encoding, path).lstrip())  # expat cannot decode GBK
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not valid XML: {error}") from None


def read_json(path: str, schema: type[T]) -> T:
    data = _read_something(path)
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8" or not data.isascii():
            data = _decode(data, encoding, path).encode()
        if b"NaN" in data or b"Infinity" in data:  # not JSON, but Python writes them
            data = _NOT_A_NUMBER.sub(lambda match: match[1] or b"null", data)
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} does not have the expected structure: {error}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        offset = int(place[1]) if place else len(data)
        line = data.count(b"\n", 0, offset) + 1
        column = offset - data.rfind(b"\n", 0, offset)
        raise UserError(f"{path}, line {line}, column {column}: {error}") from None


def parse_number(text: str | None, where: str) -> float:
    try:
        return float(text or "")
    except ValueError:
        if re.fullmatch(r"\s*-?\d+,\d+\s*", text or ""):
            raise UserError(f"{where}: '{text}' has a decimal comma; write it with a point") from None
        raise UserError(f"{where}: expected a number, found '{(text or '')[:60]}'") from None


def _read_something(path: str) -> bytes:
    data = Store(path).read("")
    if not data or data.isspace():
        raise UserError(f"{path} is empty: export or copy it again")
    return data


def _decode(data: bytes, encoding: str, path: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.upper().removesuffix("-SIG")
        raise UserError(f"{path} is not {name} text (byte {error.start}): save it as UTF-8") from None
    except LookupError:
        raise UserError(f"{path} declares the unknown encoding {encoding}: save it as UTF-8") from None
