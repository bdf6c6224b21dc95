"""The mining stage: a piece of a caption file in, the count of each concept in it out."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from ovd_corpus.tagging import count_concepts
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.task import Hardware
from ovd_pipeline.jobs.corpus.caption_files import Piece, read_captions


class MiningStage:
    def __init__(self, ledger: Ledger, pieces: list[Piece], hardware: Hardware) -> None:
        self.ledger = ledger
        self.pieces = pieces

    def __call__(self, unit: int) -> Receipt:
        counts = Counter[str]()

        def captions() -> Iterator[str]:
            for caption in read_captions(self.pieces[unit]):
                counts["captions" if caption.strip() else "blank_captions"] += 1
                yield caption

        mentions = msgspec.json.encode(count_concepts(captions()))
        return Receipt(
            self.ledger.write(self.ledger.scratch(f"mined/{unit:06d}.json"), mentions), dict(counts)
        )
