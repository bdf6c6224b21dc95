"""Embedding captions, beside open_clip's encode_text at the same precision."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch

from benchmarks.measure import Result, timed
from ovd_corpus.clip_files import clip_folder
from ovd_corpus.hardware import choose_dtype, default_device
from ovd_corpus.text_encoder import TextEncoder


@torch.no_grad()
def open_clip_encode(
    model: torch.nn.Module, texts: Sequence[str], batch: int, dtype: torch.dtype
) -> np.ndarray:
    device = default_device()
    parts = []
    for start in range(0, len(texts), batch):
        tokens = open_clip.tokenize(list(texts[start : start + batch])).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            parts.append(model.encode_text(tokens, normalize=True).float().cpu())
    return torch.cat(parts).numpy()


def run(data: Path) -> Iterator[Result]:
    """On COCO's captions, which are as long as pseudo captions and share fewer beginnings."""
    device = default_device()
    dtype = choose_dtype(device)
    on_gpu = device.type == "cuda"
    file = json.loads((data / "coco" / "annotations" / "captions_train2017.json").read_bytes())
    texts = list(dict.fromkeys(item["caption"] for item in file["annotations"]))[: 32_768 if on_gpu else 512]
    some = texts[: len(texts) // 8]
    for name in ("RN50", "ViT-L-14"):
        encoder = TextEncoder.load(name)
        model = open_clip.create_model(f"local-dir:{clip_folder(name)}").to(device).eval()
        encoder.encode(texts[-8:])
        open_clip_encode(model, texts[-2:], 2, dtype)
        ours, seconds = timed(partial(encoder.encode, texts))
        runs = [
            timed(partial(open_clip_encode, model, some, b, dtype))
            for b in ((512, 2048) if on_gpu else (8, 64))
        ]
        best = len(some) / min(elapsed for _, elapsed in runs)
        yield Result(f"Caption embedding, {name}", len(texts) / seconds, "captions/s", "`encode_text`", best)
        exact = runs[0][0] if dtype == torch.float32 else open_clip_encode(model, some, 64, torch.float32)
        stored = ours[: len(some)].astype(np.float16).astype(np.float64)
        cosines = (stored * exact).sum(axis=1) / np.linalg.norm(stored, axis=1)
        yield Result(f"Its least cosine to float32 `encode_text`, {name}", cosines.min(), "")
