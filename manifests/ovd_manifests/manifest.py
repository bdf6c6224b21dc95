"""manifest.json: what an output holds and how it was made. It is written last, so it marks completion."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import msgspec

from ovd_manifests.checksums import FileInfo
from ovd_manifests.errors import UserError
from ovd_manifests.privacy import locate, shareable
from ovd_manifests.store import Store

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# How the names end of those settings that never hold a location.
_TEXT_SETTINGS = ("prompt", "template", "subject", "questions", "names", "classes")

Kind = Literal["shards", "corpus", "captioner"]
Benchmark = Literal["coco", "ov_coco", "lvis", "voc", "fg_ovd"]


class ModelRef(msgspec.Struct, frozen=True):
    name: str  # as the user gave it: a short name, a Hugging Face repository or a folder
    revision: str  # the repository's commit, or a digest of the folder's files

    def shareable(self) -> "ModelRef":
        return ModelRef(shareable(self.name), self.revision)


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    kind: Kind
    settings: dict[str, Any]
    models: dict[str, ModelRef]  # by role: "text_encoder", "captioner"
    inputs: dict[str, str]  # a SHA-256 fingerprint for each input
    counts: dict[str, int]
    seconds: dict[str, float]  # by stage
    files: dict[str, FileInfo]  # by path below the output folder
    units: dict[str, int] = {}  # the sizes that the work was cut to
    # By stage: its precision, and what became of each fast path. Workers that differed give several values.
    ran: dict[str, dict[str, list[str]]] = {}
    shards: dict[str, int] = {}  # images in each shard, in order
    benchmark: Benchmark | None = None  # whose evaluation rules apply


class _Version(msgspec.Struct):
    format_version: int


def check_version(version: int, where: str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{where} has format version {version}, but this ovdkit reads up to {FORMAT_VERSION}: upgrade it"
        )


def json_bytes(value: object) -> bytes:
    """Indented, for people to read too."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def change_locations(settings: Any, change: Callable[[str], str]) -> Any:
    """Plain settings with `privacy.shareable` or `privacy.locate` applied to whatever may be a location."""
    if isinstance(settings, dict):
        return {
            key: value if key.endswith(_TEXT_SETTINGS) else change_locations(value, change)
            for key, value in settings.items()
        }
    if isinstance(settings, list):
        return [change_locations(value, change) for value in settings]
    return change(settings) if isinstance(settings, str) else settings


def with_locations(manifest: Manifest, change: Callable[[str], str]) -> Manifest:
    models = {role: ModelRef(change(model.name), model.revision) for role, model in manifest.models.items()}
    return msgspec.structs.replace(
        manifest, settings=change_locations(manifest.settings, change), models=models
    )


def write_manifest(store: Store, manifest: Manifest) -> None:
    store.write(MANIFEST, json_bytes(with_locations(manifest, shareable)))


def read_manifest(store: Store, kind: Kind | None = None) -> Manifest:
    where = store.show(MANIFEST)
    if not store.exists(MANIFEST):
        raise UserError(
            f"{where} is missing: not a pipeline output, or an unfinished one (rerun its command)"
        )
    data = store.read(MANIFEST)
    try:
        check_version(msgspec.json.decode(data, type=_Version).format_version, where)
        manifest = msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise UserError(f"{where} is not an ovdkit manifest: {error}") from None
    if kind not in (None, manifest.kind):
        raise UserError(f"{store.show()} is a {manifest.kind} output, where a {kind} output is needed")
    return with_locations(manifest, locate)


def damaged_files(store: Store, files: dict[str, FileInfo], checksums: bool = True) -> dict[str, str]:
    """What is wrong with each file that is not as recorded. Without checksums, only sizes count."""
    sizes = store.sizes_of(files)

    def problem(name: str) -> str | None:
        if name not in sizes:
            return "missing"
        if sizes[name] != files[name].size:
            return f"{sizes[name]:,} bytes instead of {files[name].size:,}"
        return "wrong checksum" if checksums and store.file_info(name) != files[name] else None

    with ThreadPoolExecutor() as pool:
        problems = pool.map(problem, files) if checksums else map(problem, files)
        return {name: found for name, found in zip(files, problems, strict=True) if found}


def predates_descriptions(settings: dict[str, Any]) -> bool:
    """Whether these recorded settings are those of ovdkit 0.2's `captions`, which also left out crowds."""
    return settings.get("command") == "captions" and "questions" not in settings
