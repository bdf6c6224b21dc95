"""Users' lists: one concept a line, with or without a count after a comma, a semicolon or a tab."""

import csv
import json
import re
from collections import Counter
from typing import NamedTuple

from ovd_corpus.names import concept_name
from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.datasets.selection import MAX_NAME_LENGTH

_COUNT = re.compile(r"\d{1,15}(\.0*)?")
_NO_ENTRY = re.compile(r"[\s,;]*|#\s.*|sep=.")  # blank, a comment, or a spreadsheet's hint
_HEADERS = {"name", "concept", "noun", "word"}


class ConceptList(NamedTuple):
    mentions: Counter[str]  # 0 where the list gives no count
    without_letters: int  # lines that were left out


def read_list(path: str) -> ConceptList:
    data = Store(path).read("")
    try:
        text = data.decode(json.detect_encoding(data))  # goes by the byte-order mark, if there is one
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None
    lines = [
        (number, line.strip())
        for number, line in enumerate(text.splitlines(), 1)
        if not _NO_ENTRY.fullmatch(line)
    ]
    mentions = Counter[str]()
    without_letters = 0
    for number, line in lines:
        if len(line) > MAX_NAME_LENGTH:
            raise UserError(f"{path}, line {number}: a concept has at most {MAX_NAME_LENGTH} characters")
        delimiter = next((each for each in "\t;" if each in line), ",")
        name, *rest = (cell.strip() for cell in next(csv.reader([line], delimiter=delimiter)))
        count = delimiter.join(rest).strip(delimiter)
        if count and not _COUNT.fullmatch(count):
            if number == lines[0][0] and name.lower() in _HEADERS:
                continue
            raise UserError(
                f"{path}, line {number}: expected a concept, alone or with a count ('street sign,120'), "
                f"not '{line[:80]}'. Put a concept that has a comma in double quotes"
            )
        if name := concept_name(name):
            mentions[name] += int(float(count or 0))
        else:
            without_letters += 1
    if not mentions:
        raise UserError(f"{path} holds no concepts")
    return ConceptList(mentions, without_letters)
