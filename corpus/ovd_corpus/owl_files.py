"""Where an OWL-ViT's or OWLv2's files are, and loading them into transformers' classes."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ovd_manifests.hub import model_folder

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PATTERNS = ("*.json", "merges.txt", WEIGHTS)
TOKENIZERS = (("tokenizer.json",), ("merges.txt", "vocab.json", "tokenizer_config.json"))  # either serves
CLASSES = {"owlvit": "OwlViTForObjectDetection", "owlv2": "Owlv2ForObjectDetection"}


class OwlShape(NamedTuple):
    kind: str  # a key of CLASSES
    image_side: int
    text_width: int


def is_owl(folder: Path) -> bool:
    try:
        return json.loads((folder / CONFIG).read_bytes())["model_type"] in CLASSES
    except (OSError, ValueError, KeyError, TypeError):
        return False


def owl_folder(name: str, revision: str | None = None) -> Path:
    """The files of a Hugging Face repository, or of a folder like one."""

    def is_complete(folder: Path) -> bool:
        has_tokenizer = any(all((folder / each).is_file() for each in files) for files in TOKENIZERS)
        return is_owl(folder) and has_tokenizer and (folder / WEIGHTS).is_file()

    return model_folder(name, PATTERNS, is_complete, revision)


def owl_shape(folder: Path) -> OwlShape:
    """A config may leave out what has transformers' default value."""
    config = json.loads((folder / CONFIG).read_bytes())
    image_side = config["vision_config"].get("image_size", 768)
    return OwlShape(config["model_type"], image_side, config["text_config"].get("hidden_size", 512))


def load_owl(folder: Path) -> Any:
    """The whole model, frozen. Its weights are mapped from the file, so unused parts cost nothing."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        model = getattr(transformers, CLASSES[owl_shape(folder).kind]).from_pretrained(
            folder, dtype=torch.float32
        )
    return model.eval().requires_grad_(False)


def towers(model: Any) -> Any:
    """The part that holds `vision_model`, `text_model` and `text_projection`."""
    return getattr(model, model.config.model_type)
