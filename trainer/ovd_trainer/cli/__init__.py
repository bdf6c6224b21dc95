"""ovd-trainer. Each command imports torch itself, so that `--help` and simple mistakes answer at once."""

import sys

from ovd_manifests.cli import new_app, run
from ovd_trainer.cli import detect, doctor, evaluate, export, fetch, train

app = new_app("Train open-vocabulary detectors on shards, evaluate them, and query them with free text.")
for command in (train.train, fetch.fetch, evaluate.evaluate, evaluate.objectness, detect.detect):
    app.command()(command)
app.command()(export.export)
app.command()(doctor.doctor)


def main() -> None:
    sys.argv[1:] = detect.spread_queries(sys.argv[1:])
    try:
        run(app)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which may not be imported
            raise
        sys.exit("error: the GPU ran out of memory: rerun with a lower --set run.micro_batch")
