import sys
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ovd_corpus.clip_files import clip_reference
from ovd_corpus.prompts import BEST_TEMPLATES, embed_mean_prompt
from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.store import Store
from ovd_trainer.cli import main
from ovd_trainer.models.parts import backbones
from ovd_trainer.training.loop import train
from tests.trainer.open_samples import write_inputs
from tests.trainer.owl_samples import only, owl_recipe
from tests.trainer.samples import CPU, NAMES, WIDTH, random_records, tiny_recipe, write_shards


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs ovd-trainer in an empty folder, and returns its exit status or error message."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ovd-trainer", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def web_server(monkeypatch):
    """Serves a folder on loopback, and returns its address with the password SECRET in it."""
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with ExitStack() as running:

        def serve(folder):
            handler = partial(SimpleHTTPRequestHandler, directory=folder)
            server = running.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            running.callback(server.shutdown)
            return f"http://me:SECRET@127.0.0.1:{server.server_port}"

        yield serve


@pytest.fixture
def small_clip(monkeypatch):
    monkeypatch.setitem(backbones.CLIPS, "clip-rn50", ("RN50", (1, 1, 1, 1), 4, WIDTH))


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """Eleven images in three uneven shards."""
    return write_shards(tmp_path_factory.mktemp("shards"), random_records(11), [7, 1, 3])


@pytest.fixture(scope="session")
def clip_shards(tmp_path_factory, tiny_clip):
    """Five images, with prompts from a text encoder that can be loaded."""
    # A random encoder heeds the template more than the name, so every prompt here is their ensemble.
    means = embed_mean_prompt(TextEncoder.load(tiny_clip, precision="float32"), NAMES, BEST_TEMPLATES)
    prompts = means[:, None].repeat(len(BEST_TEMPLATES), axis=1)
    folder, records = tmp_path_factory.mktemp("clip-shards"), random_records(5, captions=0, seed=1)
    return write_shards(folder, records, encoder=clip_reference(tiny_clip), prompts=prompts)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory, tiny_clip):
    """Shards with masks and pseudo captions, and the caption shards and corpus that go with them."""
    return write_inputs(tmp_path_factory.mktemp("inputs"), tiny_clip)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, clip_shards):
    """A run that has memorised `clip_shards`, unpadded, just as they are evaluated."""
    out = tmp_path_factory.mktemp("run")
    recipe = tiny_recipe(
        "steps=300",
        "batch=2",
        "run.micro_batch=1",
        "model.dropout=0",
        "augment={short_sides: [64], crop: 0, flip: 0}",
        "negatives={shared_images: 4, sampled_classes: 4}",
        "optimizer={lr: 0.005, warmup_steps: 10, schedule: cosine}",
        "model.logit_scale=60",
        "test.ensemble=embeddings",
    )
    assert train(recipe, clip_shards, Store(out), CPU, clip_shards)
    return out


@pytest.fixture(scope="session")
def red_and_green(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), only({"red", "green"}, random_records(30, 0)))


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, tiny_owl, red_and_green):
    out = tmp_path_factory.mktemp("tuned")
    held_out = write_shards(
        tmp_path_factory.mktemp("val"), only({"red", "green"}, random_records(10, 0, seed=9))
    )
    assert train(owl_recipe(tiny_owl, "steps=160"), red_and_green, Store(out), CPU, held_out)
    return out
