"""CLIP's image tower."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from open_clip.model import _build_vision_tower
from PIL import Image
from safetensors import safe_open

from ovd_corpus.clip_files import WEIGHTS, clip_config, clip_folder
from ovd_corpus.hardware import Precision, default_device, fastest_dtype

IMAGES_PER_BATCH = {"cpu": 4, "mps": 32, "cuda": 256}


def load_image_tower(name: str, revision: str | None = None) -> Any:
    """open_clip's image tower alone, in float32 on the CPU, with its `image_mean` and `image_std`."""
    folder = clip_folder(name, revision)
    config = clip_config(folder)
    model = config["model_cfg"]
    preprocessing = config.get("preprocess_cfg", {})
    tower = _build_vision_tower(model["embed_dim"], model["vision_cfg"], model.get("quick_gelu", False))
    with safe_open(folder / WEIGHTS, "pt") as file:
        tower.load_state_dict({key: file.get_tensor(f"visual.{key}") for key in tower.state_dict()})
    tower.image_mean = preprocessing.get("mean", OPENAI_DATASET_MEAN)
    tower.image_std = preprocessing.get("std", OPENAI_DATASET_STD)
    return tower.eval()


class ImageEncoder:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        device: torch.device | None = None,
        precision: Precision = "auto",
    ) -> None:
        self.device = device or default_device()
        self.dtype = fastest_dtype(self.device, precision)
        self.tower = load_image_tower(name, revision).to(self.device, memory_format=torch.channels_last)
        self.width: int = clip_config(clip_folder(name, revision))["model_cfg"]["embed_dim"]
        self.side = int(np.max(self.tower.image_size))
        self.mean = 255 * torch.tensor(self.tower.image_mean, device=self.device)
        self.std = 255 * torch.tensor(self.tower.image_std, device=self.device)

    def prepare(self, image: Image.Image) -> np.ndarray:
        """Squashed to a square: CLIP's usual centre crop would cut the ends off a long object."""
        return np.asarray(image.resize((self.side, self.side), Image.Resampling.BICUBIC))

    @torch.no_grad()
    def encode(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """Unit vectors, float32 [images, width], for prepared images."""
        size = IMAGES_PER_BATCH[self.device.type]
        embeddings = [torch.zeros(0, self.width, device=self.device)]
        for start in range(0, len(pixels), size):
            batch = torch.from_numpy(np.stack(pixels[start : start + size])).to(self.device)
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                embeddings.append(self.tower(((batch - self.mean) / self.std).permute(0, 3, 1, 2)))
        return torch.nn.functional.normalize(torch.cat(embeddings).float(), dim=-1).cpu().numpy()
