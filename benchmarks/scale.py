"""A run the size of Visual Genome with tiny images and trivial models, to see how the plumbing grows.

Not part of `make bench`: python -m benchmarks.scale IMAGES TEXT_ENCODER
"""

import io
import tempfile
import time
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from benchmarks.planning import peak_gigabytes, write_visual_genome
from ovd_manifests.store import Store
from ovd_pipeline.datasets.spec import load_dataset
from ovd_pipeline.engine.runner import Runner
from ovd_pipeline.jobs.shards.job import run_job


class Parrot:
    """A captioner that ends every caption with "red."."""

    max_crops = None

    def __init__(self, settings: object, device: object, dtype: object) -> None:
        import torch  # only in workers, so that the driver's memory is the real command's

        from tests.tiny_models import tiny_tokenizer

        self.tokenizer = tiny_tokenizer(["<end>", "<pad>"])
        self.end_tokens = [0]
        self.logits = 99 * torch.eye(len(self.tokenizer))[self.tokenizer(" red.").input_ids]

    def prepare(self, crop: Image.Image) -> None:
        return None

    def start(self, requests: list, rows: int, steps: int) -> "Parrot":
        self.crops = len(requests)
        return self

    def restart(self) -> object:
        return self.logits[0].repeat(self.crops, 1)

    def step(self, parents: np.ndarray, tokens: np.ndarray) -> object:
        return self.logits[1].repeat(len(parents), 1)


def main(images: int, text_encoder: str) -> None:
    picture = io.BytesIO()
    Image.new("RGB", (32, 32), "teal").save(picture, "JPEG")
    # Units as large as a GPU's.
    settings = [
        "captions_per_object=1",
        "top_k=1",
        "unit_objects=8192",
        "batch_objects=1024",
        "shard_images=350",
    ]
    models = [f"captioner={__file__}:Parrot", f"text_encoder={text_encoder}"]
    with tempfile.TemporaryDirectory() as folder, Runner() as runner:
        write_visual_genome(Path(folder), images, picture.getvalue(), side=32)
        start = time.perf_counter()
        spec = load_dataset("vg_dedup", folder, [*settings, *models]).spec
        manifest = run_job(spec, Store(f"{folder}/out"), runner, with_captions=True)
        seconds = time.perf_counter() - start
    objects = manifest.counts["input_objects"]
    work = sum(manifest.seconds.values())
    print(f"{objects:,} objects: {seconds:.0f} s, of work {work:.0f} s; driver {peak_gigabytes():.2f} GB")
    print(manifest.seconds)


if __name__ == "__main__":
    typer.run(main)
