"""Setting a worker's torch up for the share of the machine that it was given."""

import torch

from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_pipeline.engine.task import Hardware


def worker_device(hardware: Hardware) -> torch.device:
    if hardware.gpus and not torch.cuda.is_available():
        raise UserError(
            "this machine has a GPU that its torch cannot use: install a torch that suits the driver, "
            "or run on the processors with CUDA_VISIBLE_DEVICES="
        )
    torch.set_num_threads(1 if hardware.gpus else hardware.threads)  # beside a GPU, the threads decode
    torch.cuda.empty_cache()  # of the last stage
    return torch.device("cuda" if hardware.gpus else "cpu")


def load_text_encoder(model: ModelRef, hardware: Hardware) -> TextEncoder:
    return TextEncoder.load(model.name, model.revision, worker_device(hardware))
