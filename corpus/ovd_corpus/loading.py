"""Loading whichever kind of text encoder an output has recorded."""

import torch

from ovd_corpus.clip_files import encoder_folder
from ovd_corpus.encoders import Encoder
from ovd_corpus.hardware import Precision, default_device
from ovd_corpus.owl_files import is_owl


def load_encoder(
    name: str, revision: str | None = None, device: torch.device | None = None, precision: Precision = "auto"
) -> Encoder:
    """Each kind's library takes seconds to import, so only the one that is needed is."""
    folder = encoder_folder(name, revision)
    if is_owl(folder):
        from ovd_corpus.owl_text import OwlTextEncoder

        return OwlTextEncoder(folder, device or default_device())
    from ovd_corpus.text_encoder import TextEncoder

    return TextEncoder.load(name, revision, device, precision)
