"""Parsing YAML that may come from anyone: a few hundred bytes of aliases can stand for gigabytes."""

from typing import Any

import yaml

from ovd_manifests.errors import UserError

MAX_DEPTH = 20
MAX_ALIASED_VALUES = 100_000


def parse_yaml(text: str | bytes, where: str, as_text: bool = False) -> Any:
    """`as_text` leaves every value a string, so that a class may be called "no"."""
    try:
        _check_size(text, where)
        return yaml.load(text, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{where} is not valid YAML: {error}") from None


def _check_size(text: str | bytes, where: str) -> None:
    """Count the values that aliases stand for, without building any."""
    values = aliased = 0
    sizes: dict[str | None, int] = {}  # by anchor
    unfinished: list[tuple[str | None, int]] = []  # each open list or mapping's anchor, and its first value
    for event in yaml.parse(text):
        if isinstance(event, yaml.AliasEvent):
            is_inside_itself = any(anchor == event.anchor for anchor, _ in unfinished)
            size = MAX_ALIASED_VALUES + 1 if is_inside_itself else sizes.get(event.anchor, 1)
            values += size
            aliased += size
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, first = unfinished.pop()
            sizes[anchor] = values - first
        if len(unfinished) > MAX_DEPTH:
            raise UserError(f"{where} is nested over {MAX_DEPTH} levels deep, which is the limit")
        if aliased > MAX_ALIASED_VALUES:
            raise UserError(f"the aliases in {where} stand for over {MAX_ALIASED_VALUES:,} values, the limit")
