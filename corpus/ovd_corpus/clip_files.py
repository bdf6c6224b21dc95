"""Which CLIP a `text_encoder` setting means, and where its files are. Importing this loads no model."""

import json
from pathlib import Path
from typing import Any

from ovd_corpus import owl_files
from ovd_manifests.errors import UserError
from ovd_manifests.hub import model_folder, model_revision
from ovd_manifests.manifest import ModelRef

REPOSITORIES = {
    "RN50": "timm/resnet50_clip.openai",
    "ViT-L-14": "timm/vit_large_patch14_clip_224.openai",
}
CONFIG = "open_clip_config.json"
WEIGHTS = "open_clip_model.safetensors"
_PLAIN_TOWER = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}


def clip_folder(name: str, revision: str | None = None) -> Path:
    """The files of a short name, an open_clip repository (`hf-hub:` is optional) or a folder like one."""
    files = (CONFIG, WEIGHTS)
    folder = model_folder(
        _source(name), files, lambda folder: all((folder / f).is_file() for f in files), revision
    )
    if unusual := sorted(clip_config(folder)["model_cfg"]["text_cfg"].keys() - _PLAIN_TOWER):
        raise UserError(f"'{name}' is not a plain CLIP: its text tower sets {unusual[0]}")
    return folder


def encoder_folder(name: str, revision: str | None = None) -> Path:
    """As `clip_folder`, but an OWL detector's repository or folder serves too."""
    source = _source(name)
    configs = (CONFIG, owl_files.CONFIG)
    folder = model_folder(
        source, configs, lambda folder: any((folder / f).is_file() for f in configs), revision
    )
    return owl_files.owl_folder(source, revision) if owl_files.is_owl(folder) else clip_folder(name, revision)


def _source(name: str) -> str:
    source = REPOSITORIES.get(name, name.removeprefix("hf-hub:"))
    if "/" not in source and not Path(source).is_dir():
        raise UserError(
            f"unknown text_encoder '{name}': use {', '.join(REPOSITORIES)}, hf-hub:OWNER/NAME or a folder"
        )
    return source


def clip_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / CONFIG).read_bytes())


def clip_reference(name: str) -> ModelRef:
    """What outputs record about their text encoder. Fetches its files if they are not cached."""
    repository = name.removeprefix("hf-hub:")
    short_names = {value: key for key, value in REPOSITORIES.items()}
    folder = encoder_folder(name)
    is_folder = name not in REPOSITORIES and Path(repository).is_dir()
    return ModelRef(
        str(folder) if is_folder else short_names.get(repository, repository), model_revision(folder)
    )


def same_encoder(one: ModelRef, other: ModelRef) -> bool:
    """By the repository's commit, or the digest of a folder, which may move."""
    return one.revision == other.revision
