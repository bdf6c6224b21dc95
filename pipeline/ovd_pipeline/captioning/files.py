"""Where a captioner's files are, and whether it can be used. Importing this loads no model."""

import json
from pathlib import Path

from ovd_manifests.errors import UserError
from ovd_manifests.hub import model_folder, model_revision
from ovd_manifests.manifest import ModelRef

MODEL_TYPES = ("idefics3", "smolvlm")
_PATTERNS = ("*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors")


def captioner_folder(name: str, revision: str | None = None) -> Path:
    folder = model_folder(name, _PATTERNS, _is_complete, revision)
    model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
    if model_type not in MODEL_TYPES:
        raise UserError(f"captioner '{name}' is a {model_type} model; only the SmolVLM family is supported")
    return folder


def captioner_reference(name: str) -> ModelRef:
    """What outputs record about their captioner. Fetches its files if they are not cached."""
    folder = captioner_folder(name)
    return ModelRef(str(folder) if Path(name).is_dir() else name, model_revision(folder))


def _is_complete(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    weights = (
        json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ["model.safetensors"]
    )
    return all((folder / name).is_file() for name in {"config.json", "tokenizer_config.json", *weights})
