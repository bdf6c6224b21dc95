"""Setting a worker's torch up for the share of the machine that it was given."""

import os

import torch

from ovd_corpus.encoders import Encoder
from ovd_corpus.hardware import check_gpu, default_device
from ovd_corpus.loading import load_encoder
from ovd_manifests.manifest import ModelRef
from ovd_pipeline.engine.task import Hardware


def worker_device(hardware: Hardware) -> torch.device:
    if hardware.gpus:
        check_gpu()
    torch.set_num_threads(1 if hardware.gpus else hardware.threads)  # beside a GPU, the threads decode
    torch.cuda.empty_cache()  # of the last stage
    return default_device() if hardware.gpus or os.environ.get("OVD_DEVICE") else torch.device("cpu")


def load_text_encoder(model: ModelRef, hardware: Hardware) -> Encoder:
    return load_encoder(model.name, model.revision, worker_device(hardware))
