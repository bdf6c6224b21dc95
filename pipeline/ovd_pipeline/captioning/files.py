"""Where a captioner's files are, and whether it can be used. Importing this loads no model."""

import hashlib
import json
import re
from importlib.util import find_spec
from pathlib import Path

from ovd_manifests.errors import UserError
from ovd_manifests.hub import model_folder, model_revision
from ovd_manifests.manifest import ModelRef

SMOLVLM = ("idefics3", "smolvlm")
PLAIN = ("blip", "git")
STYLE_CONFIG = "style_captioner.json"
MODEL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors", "projection.safetensors")


def is_served(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def plugin_parts(name: str) -> tuple[Path, str] | None:
    """The source file and class that `path/to/file.py:Class` or `module:Class` means."""
    match = re.fullmatch(r"(.+\.py|[\w.]+):(\w+)", name)
    if not match:
        return None
    try:
        spec = None if match[1].endswith(".py") else find_spec(match[1])
    except ImportError:
        spec = None
    source = Path(spec.origin if spec and spec.origin else match[1])
    if not source.is_file():
        raise UserError(f"captioner '{name}': there is no file or module {match[1]}")
    return source.resolve(), match[2]


def captioner_folder(name: str, revision: str | None = None) -> Path:
    folder = model_folder(name, MODEL_FILES, has_model_files, revision)
    if not (folder / STYLE_CONFIG).is_file() and (problem := _why_unusable(folder)):
        raise UserError(f"captioner '{name}' cannot be used: {problem}")
    return folder


def captioner_reference(name: str) -> ModelRef:
    """What outputs record about their captioner. Fetches its files if they are not cached."""
    if is_served(name):
        from ovd_pipeline.captioning.server import Server  # requests is slow to import

        server = Server(name)
        server.check_continues()
        return ModelRef(name, server.model_name)
    if plugin := plugin_parts(name):
        source, class_name = plugin
        return ModelRef(f"{source}:{class_name}", hashlib.sha256(source.read_bytes()).hexdigest())
    folder = captioner_folder(name)
    if (folder / STYLE_CONFIG).is_file():
        from ovd_corpus.clip_files import clip_folder

        clip_folder(**json.loads((folder / STYLE_CONFIG).read_bytes())["image_encoder"])
    return ModelRef(str(folder) if Path(name).is_dir() else name, model_revision(folder))


def _why_unusable(folder: Path) -> str | None:
    config = json.loads((folder / "config.json").read_bytes())
    kind = config.get("model_type")
    classes = " ".join(config.get("architectures") or ())
    if kind in SMOLVLM or (kind in PLAIN and re.search("ForConditionalGeneration|ForCausalLM", classes)):
        return None
    if "vision_config" not in config or "ForConditionalGeneration" not in classes:
        return f"{classes or kind} is not an image-to-text model of a kind that can continue a caption"
    if config.get("is_encoder_decoder") or "auto_map" in config:
        return f"{classes} is an encoder-decoder model, or needs code from its repository"
    if not any(folder.glob("chat_template.*")):
        return f"{classes} has no chat template, and is neither BLIP nor GIT"
    return None


def has_model_files(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    weights = (
        json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ["model.safetensors"]
    )
    return all((folder / name).is_file() for name in {"config.json", "tokenizer_config.json", *weights})
