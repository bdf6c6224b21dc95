"""The pipeline's models with random weights, with every fast path proved."""

from typing import NamedTuple

import torch
from joblib import cpu_count

from ovd_corpus.fast_paths import FastPaths
from ovd_corpus.int8 import prove_int8
from ovd_manifests.errors import UserError
from ovd_manifests.settings import resolve
from ovd_pipeline.captioning.settings import CAPTIONER
from ovd_pipeline.datasets.shard_settings import ShardSettings
from ovd_pipeline.doctor.captions import Depth, Patient
from ovd_pipeline.doctor.texts import prove_packing


class Trial(NamedTuple):
    depth: Depth
    batch: int
    batches: int
    baseline_batch: int
    texts: int


ON_A_GPU = Trial(Depth(12, 30), 256, 4, 32, 8000)
ON_A_PROCESSOR = Trial(Depth(1, 2), 1, 1, 1, 16)


def examine(overrides: list[str], device: torch.device) -> FastPaths:
    trial = ON_A_GPU if device.type == "cuda" else ON_A_PROCESSOR
    settings = resolve(ShardSettings, {}, overrides, "the doctor's settings")
    if settings.captioner != CAPTIONER or settings.precision == "int8" or not settings.captions_per_object:
        raise UserError(
            "the doctor samples with the default captioner; `captions --dry-run` tries anything else"
        )
    paths = FastPaths(timed=True)
    patient = Patient(settings, trial.depth, device, paths)
    size = settings.batch_objects or trial.batch
    threads = settings.threads or cpu_count()
    patient.rate(size, 1, threads)
    ours = patient.rate(size, trial.batches, threads)
    patient.prove_whole()
    prove_packing(paths, device, trial.depth.vision, trial.texts)
    if device.type == "cpu":
        prove_int8(paths)
    print(f"\nFast paths, each against its plain form\n{paths.table()}")
    layers = f"{trial.depth.vision} + {trial.depth.text} layers"
    print(f"\n{settings.captions_per_object} captions for each crop, with {layers}")
    print(f"  ovdkit        {_rounded(ours)} objects/s, with descriptions")
    theirs = patient.baseline_rate(trial.baseline_batch)
    print(f"  transformers  {_rounded(theirs)} objects/s\n  ratio         {ours / theirs:.2f}")
    return paths


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
