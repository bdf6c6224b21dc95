"""What every reader returns, and the pieces they share."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import Benchmark
from ovd_manifests.records import ImageRecord
from ovd_manifests.skipped import Skip
from ovd_manifests.store import Store

T = TypeVar("T")
Id = int | str | float
NO_BOX = (0.0, 0.0, 0.0, 0.0)
_NOT_A_NUMBER = re.compile(rb'("(?:[^"\\]|\\.)*+")|NaN|-?Infinity')  # strings are matched to be left alone


class Source(NamedTuple):
    """Records as read: each object has its source's labels as `names`, and nothing is checked yet."""

    images: Iterator[ImageRecord]
    classes: list[ClassRecord] | None  # None: any name is a class, and objects come without `classes`
    orphans: tuple[Skip, ...] = ()  # annotations that belong to no image or class
    benchmark: Benchmark | None = None  # if the file itself tells


def id_text(value: Id) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def read_text(path: str) -> str:
    try:
        return Store(path).read("").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None


def read_json(path: str, schema: type[T]) -> T:
    data = Store(path).read("")
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        if b"NaN" in data or b"Infinity" in data:  # not JSON, but Python writes them
            data = _NOT_A_NUMBER.sub(lambda match: match[1] or b"null", data)
        return msgspec.json.decode(data, type=schema, strict=False)
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except msgspec.ValidationError as error:
        raise UserError(f"{path} does not have the expected structure: {error}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        offset = int(place[1]) if place else len(data)
        line, column = data.count(b"\n", 0, offset) + 1, offset - data.rfind(b"\n", 0, offset)
        raise UserError(f"{path}, line {line}, column {column}: {error}") from None
