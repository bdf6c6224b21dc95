"""The model, its text conventions, and its folder."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from ovd_manifests.manifest import FORMAT_VERSION, ModelRef, check_version
from ovd_pipeline.captioning.files import STYLE_CONFIG

PROJECTION = "projection.safetensors"
IGNORED = -100


def style_phrase(style: str) -> str:
    return f"{style.capitalize()} description:"


def training_text(caption: str) -> str:
    """Lower case, and without the article, so that a class name can begin it."""
    return " " + re.sub(r"^(an?|the) ", "", " ".join(caption.lower().split())).rstrip(" .")


class Projection(nn.Module):
    """CLIP's embeddings all point much the same way, so they are standardised first."""

    def __init__(self, mean: torch.Tensor, std: torch.Tensor, width: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(mean)
        self.std = nn.Buffer(std)
        self.linear = nn.Linear(len(mean), width)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.linear(((images - self.mean) / self.std).to(self.linear.weight.dtype))


class StyleModel(nn.Module):
    def __init__(self, language_model: Any, mean: torch.Tensor, std: torch.Tensor) -> None:
        super().__init__()
        self.language_model = language_model
        self.projection = Projection(mean, std, language_model.config.hidden_size)

    def embed(self, images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """One token for the image, then the text's."""
        words = self.language_model.get_input_embeddings()(tokens)
        return torch.cat([self.projection(images)[..., None, :].to(words.dtype), words], dim=-2)

    def forward(
        self, images: torch.Tensor, tokens: torch.Tensor, labels: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """The next-token loss. The head is most of a small model's work, so it sees only labelled tokens."""
        embeddings = self.embed(images, tokens[:, :-1])
        states = self.language_model.base_model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
        logits = self.language_model.get_output_embeddings()(states[labels != IGNORED])
        return {"loss": nn.functional.cross_entropy(logits.float(), labels[labels != IGNORED])}


def save_style_model(
    folder: Path, model: StyleModel, tokenizer: Any, encoder: ModelRef, losses: dict[str, float]
) -> None:
    model.language_model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file(model.projection.state_dict(), folder / PROJECTION)
    image_encoder = {"name": encoder.name, "revision": encoder.revision}
    config = {"format_version": FORMAT_VERSION, "image_encoder": image_encoder, "held_out_loss": losses}
    (folder / STYLE_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def load_style_model(folder: Path) -> tuple[StyleModel, Any, ModelRef]:
    config = json.loads((folder / STYLE_CONFIG).read_bytes())
    check_version(config["format_version"], str(folder))
    weights = load_file(folder / PROJECTION)
    model = StyleModel(AutoModelForCausalLM.from_pretrained(folder), weights["mean"], weights["std"])
    model.projection.load_state_dict(weights)
    return model.eval(), AutoTokenizer.from_pretrained(folder), ModelRef(**config["image_encoder"])
