"""Streaming the captions of COCO Captions JSON, CC3M TSV and img2dataset's output, a piece at a time."""

import codecs
import hashlib
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO, Literal, NamedTuple

import ijson

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats.img2dataset import Archive, list_archives, read_downloads

PIECE_BYTES = 16 << 20  # of a TSV file: about 100,000 captions
_ADDRESS = re.compile(r'\s*"?\w+://')


class Piece(NamedTuple):
    """A unit of mining: a JSON file, a tar file, or the TSV lines that begin in a range of bytes."""

    path: str
    kind: Literal["json", "tsv", "tar"]
    span: range
    archive: Archive | None = None


def cut_into_pieces(path: str) -> list[Piece]:
    """Also reads the first captions, so that a wrong file is refused before any work starts."""
    store = Store(path)
    if store.fs.isdir(store.root):
        pieces = [Piece(store.location, "tar", range(each.size), each) for each in list_archives(store)]
    else:
        with store.open("") as file:
            start = file.read(1024)
            size = file.seek(0, 2)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UserError(f"{path} is UTF-16 text: save it as UTF-8")
        if path.lower().endswith(".json") or re.match(rb'\s*\{\s*"', start.removeprefix(codecs.BOM_UTF8)):
            pieces = [Piece(store.location, "json", range(size))]
        else:
            starts = range(0, size, PIECE_BYTES)
            pieces = [Piece(store.location, "tsv", range(size)[at : at + PIECE_BYTES]) for at in starts]
    captions = (caption for piece in pieces for caption in read_captions(piece) if caption.strip())
    if not list(islice(captions, 1000)):
        raise UserError(f"{path} holds no captions")
    return pieces


def fingerprint(pieces: list[Piece]) -> str:
    """Of one source. A tar file without a table is too large to read for this, and is known by its size."""
    store = Store(pieces[0].path)
    if pieces[0].kind != "tar":
        return store.file_info("").sha256
    archives = [piece.archive for piece in pieces if piece.archive]
    parts = [
        (each.name, store.file_info(each.table).sha256 if each.table else each.size) for each in archives
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read_captions(piece: Piece) -> Iterator[str]:
    store = Store(piece.path)
    if piece.archive:
        yield from (download.caption for download in read_downloads(store, piece.archive))
        return
    with store.open("") as file:
        if file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        yield from (_json_captions if piece.kind == "json" else _tsv_captions)(file, piece)


def _json_captions(file: BinaryIO, piece: Piece) -> Iterator[str]:
    try:
        for number, item in enumerate(ijson.items(file, "annotations.item"), 1):
            if not isinstance(item, dict) or not isinstance(item.get("caption", 0), str | None):
                raise UserError(f"{piece.path} is not COCO Captions JSON: annotation {number} has no caption")
            yield item["caption"] or ""
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise UserError(f"{piece.path} is not valid JSON: {str(error).splitlines()[0]}") from None


def _tsv_captions(file: BinaryIO, piece: Piece) -> Iterator[str]:
    """The first line says which column holds the captions: by its header, or as the one that is no URL."""
    start, first = next(_tsv_rows(file, piece.path, file.tell(), sys.maxsize), (0, []))
    header = [cell.strip('" ').lower() for cell in first]
    has_header = "caption" in header and not any(map(_ADDRESS.match, first))
    if has_header:
        width = len(header)
        column = header.index("caption")
        start = file.tell()
    else:
        width = 2
        column = int(bool(first and _ADDRESS.match(first[0])))
    if piece.span.start > start:
        file.seek(piece.span.start - 1)
        start = piece.span.start - 1 + len(file.readline())
    for place, cells in _tsv_rows(file, piece.path, start, piece.span.stop):
        if len(cells) < width or any(cells[width:]):
            problem = f"expected {width} columns with a tab between them, found {len(cells)}"
        elif not has_header and not _ADDRESS.match(cells[1 - column]):
            problem = f"expected a URL in column {2 - column}, found '{cells[1 - column][:60]}'"
        else:
            yield cells[column]
            continue
        raise UserError(
            f"{piece.path}, line {_line_number(file, place)}: {problem}. Each line needs a caption and a "
            "URL, or the file a header with a `caption` column. A list of concepts goes after --concepts"
        )


def _tsv_rows(file: BinaryIO, path: str, start: int, stop: int) -> Iterator[tuple[int, list[str]]]:
    """The place and cells of each line that begins in this range of bytes and is not blank."""
    file.seek(start)
    while start < stop and (line := file.readline()):
        try:
            if line.strip():
                yield start, line.decode().rstrip("\r\n").split("\t")
        except UnicodeDecodeError:
            raise UserError(
                f"{path}, line {_line_number(file, start)}: not UTF-8; save it as UTF-8"
            ) from None
        start += len(line)


def _line_number(file: BinaryIO, place: int) -> int:
    file.seek(0)
    blocks = (file.read(min(PIECE_BYTES, place - at)) for at in range(0, place, PIECE_BYTES))
    return 1 + sum(block.count(b"\n") for block in blocks)
