"""ovd-pipeline. Commands import what they need when they run, so that --help is instant."""

import os
import sys

from ovd_manifests.cli import new_app, run
from ovd_pipeline.cli import captioner, cluster, corpus, datasets, doctor, outputs, shards

app = new_app("Turn box datasets into training shards for open-vocabulary detection.")
app.command("captions", help="Write shards with pseudo captions for every object.")(shards.make_shards)
app.command("shards", help="Write shards without captions: baselines and validation sets.")(
    shards.make_shards
)
app.command()(corpus.corpus_clusters)
app.command()(captioner.train_captioner)
app.command()(datasets.download)
app.command()(datasets.inspect)
app.command()(outputs.report)
app.command()(outputs.verify)
app.command()(doctor.doctor)
app.command()(cluster.fetch)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(cluster.node)


def main() -> None:
    """Having joined a cluster, it ends without taking Ray's client apart.

    That can crash while calls to a lost node are pending, and would turn a finished run into a failed one.
    """
    try:
        run(app)
    except SystemExit as end:
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            raise
        sys.stdout.flush()
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr, flush=True)
        os._exit(1 if isinstance(end.code, str) else end.code or 0)
