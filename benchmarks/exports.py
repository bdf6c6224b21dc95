"""The AP of an ONNX model under onnxruntime, to set beside what `evaluate` prints for its checkpoint.

ovd-trainer export MODEL --format onnx --threshold 0 --many-labels --set test.detections=100 --out DIR
python -m benchmarks.exports DIR/model.onnx SHARDS
"""

import json
from pathlib import Path

import numpy as np
import typer

from ovd_corpus.names import name_key
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.views import decode
from ovd_trainer.evaluation.metrics import Outcome, score
from ovd_trainer.inference.export.check import open_session
from ovd_trainer.inference.finding import Found


def main(model: Path, shards: str) -> None:
    """Every query of the model must name a class of the shards."""
    session = open_session(model.read_bytes())
    test = ShardSet(shards)
    rows = {name_key(each.name): row for row, each in enumerate(test.classes)}
    queries = json.loads(session.get_modelmeta().custom_metadata_map["queries"])
    classes = np.array([rows[name_key(query)] for query in queries])
    outcomes = []
    for sample in test.read(0, test.images):
        boxes, scores, labels = session.run(None, {"image": np.asarray(decode(sample.image, sample.record))})
        boxes[:, 2:] -= boxes[:, :2]
        outcomes.append(Outcome(sample.record, Found(boxes, scores, classes[labels])))
    figures = score(outcomes, test.classes, test.manifest.benchmark)["bbox"]
    print(f"AP {figures['AP']:.4f}  AP50 {figures['AP50']:.4f}")


if __name__ == "__main__":
    typer.run(main)
