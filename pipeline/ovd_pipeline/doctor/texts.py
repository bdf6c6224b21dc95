"""Embedding prompts with a random text tower of RN50's shape, packed and as open_clip does it."""

import copy

import torch
from open_clip.transformer import TextTransformer

from ovd_corpus.fast_paths import TOLERANCES, FastPaths
from ovd_corpus.hardware import fastest_dtype
from ovd_corpus.prompts import ALL_TEMPLATES
from ovd_corpus.text_encoder import TextEncoder

BASELINE_BATCH = 1024


@torch.inference_mode()
def prove_packing(paths: FastPaths, device: torch.device, layers: int, count: int) -> None:
    torch.manual_seed(0)
    plain_tower = TextTransformer(layers=layers, output_dim=1024).to(device).eval()
    dtype = fastest_dtype(device)
    encoder = TextEncoder(copy.deepcopy(plain_tower), dtype)
    texts = [
        ALL_TEMPLATES[at % len(ALL_TEMPLATES)].format(f"thing {at // len(ALL_TEMPLATES)}")
        for at in range(count)
    ]

    def plain() -> torch.Tensor:
        batches = encoder.tokenizer(texts).to(device).split(BASELINE_BATCH)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            embeddings = torch.cat([plain_tower(batch) for batch in batches])
        return torch.nn.functional.normalize(embeddings.float(), dim=-1).cpu()

    name = f"packing {count:,} texts"
    paths.prove(name, lambda: torch.from_numpy(encoder.encode(texts)), plain, TOLERANCES[dtype])
