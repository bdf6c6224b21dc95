"""The embedding stage of a corpus: a run of consecutive concepts in, their rows of embeddings.npy out."""

from ovd_manifests.arrays import array_bytes
from ovd_pipeline.engine.devices import load_text_encoder
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.task import Hardware


class ConceptStage:
    def __init__(self, ledger: Ledger, folder: str, texts: list[str], hardware: Hardware) -> None:
        self.ledger = ledger
        self.folder = folder
        self.texts = texts
        self.encoder = load_text_encoder(ledger.claim.models["text_encoder"], hardware)

    def __call__(self, unit: int) -> Receipt:
        size = self.ledger.claim.units["concepts"]
        truncated = self.encoder.truncated
        embeddings = self.encoder.encode(self.texts[unit * size : (unit + 1) * size]).astype("float16")
        files = self.ledger.write(f"{self.folder}/{unit:06d}.npy", array_bytes(embeddings))
        return Receipt(files, {"texts_truncated": self.encoder.truncated - truncated})
