"""Typed settings from YAML files, with `extends:` and `--set key=value` overrides."""

import difflib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect

from ovd_manifests.bounded_yaml import parse_yaml
from ovd_manifests.errors import UserError

T = TypeVar("T")
Positive = Annotated[int, msgspec.Meta(ge=1)]
BUNDLED = Path(__file__).parent


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of every group of settings."""


def bundled_names(kind: str) -> list[str]:
    """The names of the bundled `datasets` or `recipes`. Files that begin with _ are only for extending."""
    return sorted(path.stem for path in (BUNDLED / kind).glob("[!_]*.yaml"))


def find_yaml(name: str, kind: str, beside: Path = Path()) -> Path:
    """The file meant by a bundled name or by a path."""
    is_path = name.lower().endswith((".yaml", ".yml"))
    path = beside / name if is_path else BUNDLED / kind / f"{name}.yaml"
    if not path.is_file():
        raise UserError(f"'{name}' is not a file, nor one of the {kind}: {', '.join(bundled_names(kind))}")
    return path


def read_yaml(
    path: Path,
    kind: str,
    adjust: Callable[[dict[str, Any], Path], dict[str, Any]] = lambda values, _: values,
    _children: tuple[Path, ...] = (),
) -> dict[str, Any]:
    """A file's values, laid over those of the name, path or list of them that it `extends`.

    `adjust` sees each file's own values together with its path.
    """
    if path.resolve() in _children:
        raise UserError(f"{path} extends itself")
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    parents = values.pop("extends", [])
    inherited: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        parent_path = find_yaml(str(parent), kind, path.parent)
        inherited = merge(inherited, read_yaml(parent_path, kind, adjust, (*_children, path.resolve())))
    return merge(inherited, adjust(values, path))


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if nested else value
    return merged


def resolve(schema: type[T], values: dict[str, Any], overrides: Iterable[str] | None, source: str) -> T:
    """Check values against a schema after applying `key=value` overrides; `a.b=1` reaches into a group."""
    for override in overrides or ():
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, not '{override}'")
        value = _parse(key, text, _setting_type(schema, key))
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge(values, value)
    try:
        return msgspec.convert(values, schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"invalid setting for {source}: {str(error).replace('`$.', '`')}") from None


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """A line for each value that differs between two plain dictionaries."""
    lines = []
    for key in sorted(old.keys() | new.keys()):
        before = old.get(key)
        after = new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            lines += differences(before, after, f"{prefix}{key}.")
        elif before != after:
            lines.append(f"{prefix}{key}: was {before!r}, now {after!r}")
    return lines


def as_plain(settings: object) -> dict[str, Any]:
    """Settings exactly as they come back from JSON, so that stored and current ones compare."""
    return msgspec.json.decode(msgspec.json.encode(settings))


def _alternatives(info: inspect.Type) -> tuple[inspect.Type, ...]:
    return info.types if isinstance(info, inspect.UnionType) else (info,)


def _setting_type(schema: type, key: str) -> inspect.Type:
    info = inspect.type_info(schema)
    for part in key.split("."):
        if isinstance(info, inspect.DictType):
            info = info.value_type
            continue
        groups = [each for each in _alternatives(info) if isinstance(each, inspect.StructType)]
        fields = {field.encode_name: field.type for group in groups for field in group.fields}
        if part not in fields:
            hints = difflib.get_close_matches(part, fields) or sorted(fields)
            raise UserError(f"unknown setting '{key}'; did you mean one of: {', '.join(hints)}?")
        info = fields[part]
    return info


def _parse(key: str, text: str, info: inspect.Type) -> Any:
    """Text settings are taken as typed; all others are read as YAML."""
    kinds = _alternatives(info)
    if text != "null" and any(isinstance(kind, inspect.StrType) for kind in kinds):
        return text
    choices = {
        str(value): value for kind in kinds if isinstance(kind, inspect.LiteralType) for value in kind.values
    }
    if text in choices:
        return choices[text]
    if choices and len(kinds) == 1:
        raise UserError(f"setting '{key}' is one of {', '.join(choices)}, not '{text}'")
    return parse_yaml(text, f"the value of setting '{key}'")
