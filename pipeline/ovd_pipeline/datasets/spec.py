"""From the DATASET argument and the options to one typed description of the job."""

import hashlib
import posixpath
import re
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from ovd_corpus.word_lists import package_folder
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import Benchmark
from ovd_manifests.settings import Positive, Settings, bundled_names, find_yaml, read_yaml, resolve
from ovd_manifests.store import Store
from ovd_pipeline.datasets.exports import detect_export
from ovd_pipeline.datasets.formats.telling import Format
from ovd_pipeline.datasets.formats.yolo_config import is_yolo_yaml
from ovd_pipeline.datasets.framing import Exif, Sizes
from ovd_pipeline.datasets.rare_names import NameMatch
from ovd_pipeline.datasets.shard_settings import ShardSettings

PATH_KEYS = ("annotations", "images", "lvis_val", "exclude_names_file")


class Download(Settings, frozen=True, kw_only=True):
    """A zip or tar file that holds some of a dataset."""

    url: str
    into: str  # the folder to unpack it in
    gives: str  # a file or folder in the archive. If that is there, the archive is not fetched


class Spec(ShardSettings, frozen=True, kw_only=True):
    """A dataset manifest: where the data is, what to leave out, and any setting of the run."""

    annotations: str  # a file, or an export's folder
    format: Format | None = None  # None: told from the files
    images: list[str] = []  # folders
    split: str | None = None  # None: the export's training split, or all of it if it has no splits
    limit: Positive | None = None
    names: dict[str, str] = {}  # from the source's labels to phrases
    exif: Exif = "auto"
    sizes: Sizes = "auto"  # what to do where an image has another size than the declared one
    downloads: list[Download | str] = []  # a bare address is only shown, for the user to follow

    benchmark: Benchmark | None = None
    base_classes: list[str] = []  # when given, classes that are neither base nor novel are left out
    novel_classes: list[str] = []  # LVIS's rare classes are novel without being listed
    remove_novel: bool = False
    remove_empty_images: bool = False
    merge_iou: Annotated[float, Meta(gt=0, le=1)] | None = None  # boxes this alike become one object
    lvis_val: str | None = None  # remove this file's images, and objects named like its rare classes
    exclude_names: list[str] = []
    exclude_names_file: str | None = None  # one name a line
    keep_names: list[str] = []  # exempt from both kinds of removal by name
    name_match: NameMatch = "anywhere"  # where in a longer name a removed one counts
    # For image-caption sets: their vocabulary's threshold. None: 100, or less for a set smaller than COCO.
    frequency_above: Annotated[int, Meta(ge=0)] | None = None

    @property
    def has_image_captions(self) -> bool:
        return self.format in ("coco_captions", "webdataset")

    @property
    def removes_names(self) -> bool:
        return bool(self.lvis_val or self.exclude_names or self.exclude_names_file)

    @property
    def has_fractions(self) -> bool:
        """Whether boxes are read as fractions of their image, and not in pixels."""
        return self.format in ("yolo", "label_studio")


class Dataset(NamedTuple):
    spec: Spec
    name: str  # fit for a folder, and different for different files


def load_spec(
    argument: str, data: str = "data", overrides: Sequence[str] = (), options: dict[str, Any] | None = None
) -> Spec:
    """`argument` is a bundled name, a manifest, an annotation file or an export's folder."""
    bundled = bundled_names("datasets")
    if argument not in bundled and not Store(argument).exists():
        raise UserError(
            f"dataset '{argument}' is neither a path that exists nor one of: {', '.join(bundled)}"
        )
    if argument in bundled or (argument.lower().endswith((".yaml", ".yml")) and not is_yolo_yaml(argument)):
        values = read_yaml(find_yaml(argument, "datasets"), "datasets", partial(_adjust, data=data))
    else:
        values = {"annotations": argument}
    given = {key: value for key, value in (options or {}).items() if value}
    given["images"] = [*given.get("images", []), *values.get("images", [])]
    return resolve(Spec, values | given, overrides, argument)


def load_dataset(
    argument: str, data: str = "data", overrides: Sequence[str] = (), options: dict[str, Any] | None = None
) -> Dataset:
    """As `load_spec`, with the files checked and the format, annotation file and image folders settled."""
    spec = load_spec(argument, data, overrides, options)
    _require_files(spec, argument, data)
    name = argument if argument in bundled_names("datasets") else _path_name(argument)
    name += f"-{spec.split}" if (options or {}).get("split") else ""
    name += f"-limit{spec.limit}" if spec.limit else ""
    found = detect_export(spec.annotations, spec.format, spec.split)
    folders = list(dict.fromkeys(Store(folder).location for folder in (*spec.images, *found.images)))
    spec = msgspec.structs.replace(spec, annotations=found.annotations, format=found.format, images=folders)
    return Dataset(spec, re.sub(r"[^\w-]+", "_", name))


def download_advice(spec: Spec, arguments: list[str]) -> list[str]:
    """Lines for a message about missing files. `arguments` are those that `download` would need."""
    lines = []
    if archives := [f"  {each.url}" for each in spec.downloads if isinstance(each, Download)]:
        lines += [
            f"`ovd-pipeline download {shlex.join(arguments)}` fetches what is missing, from:",
            *archives,
        ]
    if pages := [f"  {each}" for each in spec.downloads if isinstance(each, str)]:
        lines += ["To get the dataset, see:", *pages]
    return lines


def _adjust(values: dict[str, Any], path: Path, data: str) -> dict[str, Any]:
    """Paths in a manifest start at its own folder, or at {data}."""
    places = {"{data}": data.rstrip("/"), "{scikit-image}": str(package_folder("skimage") / "data")}

    def locate(text: Any) -> Any:
        if not isinstance(text, str) or "://" in text:
            return text
        start, slash, rest = text.partition("/")
        return places[start] + slash + rest if start in places else str(path.parent / Path(text).expanduser())

    adjusted = values | {key: locate(values[key]) for key in PATH_KEYS if key in values}
    if "images" in values:
        folders = values["images"] if isinstance(values["images"], list) else [values["images"]]
        adjusted["images"] = [locate(folder) for folder in folders]
    if isinstance(values.get("downloads"), list):
        adjusted["downloads"] = [
            each | {"into": locate(each["into"])} if isinstance(each, dict) and "into" in each else each
            for each in values["downloads"]
        ]
    if isinstance(values.get("names"), dict):
        adjusted["names"] = {str(label): phrase for label, phrase in values["names"].items()}
    return adjusted


def _require_files(spec: Spec, argument: str, data: str) -> None:
    needed = [spec.annotations, spec.lvis_val, spec.exclude_names_file]
    if spec.format == "visual_genome":
        needed.insert(1, posixpath.join(posixpath.dirname(spec.annotations), "image_data.json"))
    found = {path: Store(path).exists() for path in needed if path}
    if all(found.values()):
        return
    lines = ["the dataset is incomplete. Expected layout (--data or DATA= moves the data folder):"]
    lines += [f"  {path}" + ("" if exists else "   (missing)") for path, exists in found.items()]
    lines += [f"  {folder}/   (images)" for folder in spec.images]
    if spec.lvis_val and not found[spec.lvis_val]:
        lines.append("LVIS's validation file says which images and names would leak into its benchmark.")
    arguments = [argument] if data == "data" else [argument, "--data", data]
    raise UserError("\n".join(lines + download_advice(spec, arguments)))


def _path_name(argument: str) -> str:
    store = Store(argument)
    path = Path(store.root).resolve() if store.is_local else Path(store.root)
    return (
        f"{path.parent.name}-{path.stem.strip('_')}"[-60:] + f"-{hashlib.sha256(bytes(path)).hexdigest()[:6]}"
    )
