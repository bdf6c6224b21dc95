"""The prompts stage: a run of consecutive classes in, their rows of the prompt arrays out."""

from ovd_corpus.prompts import embed_mean_prompt, embed_prompts
from ovd_manifests.arrays import array_bytes
from ovd_manifests.checksums import FileInfo
from ovd_manifests.classes import MEAN_PROMPTS, PROMPTS
from ovd_pipeline.engine.devices import load_text_encoder
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.task import Hardware


class PromptStage:
    def __init__(self, ledger: Ledger, names: list[str], mean_prompt: bool, hardware: Hardware) -> None:
        self.ledger = ledger
        self.names = names
        self.mean_prompt = mean_prompt
        self.encoder = load_text_encoder(ledger.claim.models["text_encoder"], hardware)

    def __call__(self, unit: int) -> Receipt:
        size = self.ledger.claim.units["classes"]
        truncated = self.encoder.truncated
        names = self.names[unit * size : (unit + 1) * size]
        arrays = {PROMPTS: embed_prompts(self.encoder, names)}
        if self.mean_prompt:
            arrays[MEAN_PROMPTS] = embed_mean_prompt(self.encoder, names)
        files: dict[str, FileInfo] = {}
        for name, array in arrays.items():
            part = self.ledger.scratch(f"parts/{unit:06d}/{name}")
            files |= self.ledger.write(part, array_bytes(array.astype("float16")))
        return Receipt(files, {"texts_truncated": self.encoder.truncated - truncated})
