"""`Detector` on pretrained OWL-ViT against transformers: images a second with ten queries, and AP."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

from benchmarks.measure import Result, timed
from benchmarks.plain_owl import MODEL, PlainOwl
from ovd_trainer import Detector
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.views import decode
from ovd_trainer.evaluation.metrics import Outcome, score

QUERIES = ["person", "car", "dog", "cat", "chair", "bottle", "cup", "bus", "umbrella", "laptop"]
IMAGES = 12
ROUNDS = 2
BATCHES = (1, 4)


def run(data: Path) -> Iterator[Result]:
    """From files to boxes. The two take turns, and each counts with its best round."""
    files = sorted((data / "coco" / "val2017").glob("*.jpg"))[:IMAGES]
    detector = Detector(MODEL)
    peer = PlainOwl(QUERIES)

    def with_peer(batch: int, files: list[Path]) -> None:
        for first in range(0, len(files), batch):
            pictures = [Image.open(file).convert("RGB") for file in files[first : first + batch]]
            peer.find(peer.see(pictures), [each.size for each in pictures])

    detector.detect(files[0], QUERIES)
    with_peer(1, files[:1])
    ours = []
    theirs = []
    for batch in BATCHES * ROUNDS:
        ours.append(timed(partial(detector.detect, files, QUERIES))[1])
        theirs.append(timed(partial(with_peer, batch, files))[1])
    result = Result("Detect with OWL-ViT, ten queries", len(files) / min(ours), "images/s")
    yield result.beside(f"transformers, {peer.dtype}", len(files) / min(theirs))


def peer_accuracy(shards: Annotated[str, typer.Option(metavar="DIR")]) -> None:
    """Print transformers' AP, to set beside that of `ovd-trainer evaluate`."""
    images = ShardSet(shards)
    peer = PlainOwl([each.name for each in images.classes])
    outcomes = []
    for sample in images.read(0, images.images):
        picture = decode(sample.image, sample.record)
        outcomes.append(Outcome(sample.record, *peer.find(peer.see([picture]), [picture.size])))
    print(score(outcomes, images.classes, images.manifest.benchmark)["bbox"])


if __name__ == "__main__":
    typer.run(peer_accuracy)
