"""Shards on a web server, and on S3 behind a loopback proxy that drops connections."""

import shutil
import threading
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest

from ovd_manifests.checksums import BLOCK
from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.training.loop import train
from tests.trainer.samples import CPU, paint, random_records, tiny_options, tiny_recipe, write_shards

REQUEST = 20_000  # bytes that are read ahead
PADDING = bytes(BLOCK // 2)  # after each image, so that a shard has several blocks


class Proxy(BaseHTTPRequestHandler):
    """Sends only half of an answer from the middle of a shard, while the server has `cuts` left."""

    def do_GET(self):
        with closing(HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, headers=dict(self.headers))
            answer = connection.getresponse()
            body = answer.read()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.end_headers()
        if self.server.cuts and int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0]) > 2 * BLOCK:
            self.server.cuts -= 1
            body = body[: len(body) // 2]
        self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def remote(bucket, s3_server, monkeypatch):
    """The same shards as the `shards` fixture, and the proxy that they are read through."""
    shards = write_shards(
        f"{bucket}/shards", random_records(11), [7, 1, 3], picture=lambda each: paint(each) + PADDING
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.upstream, proxy.cuts = urlsplit(s3_server).netloc, 0
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        options = {"endpoint_url": f"http://127.0.0.1:{proxy.server_port}", "default_block_size": REQUEST}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # as if the outage outlasted its own attempts
        monkeypatch.setattr("ovd_trainer.data.shard_set.RETRY_SECONDS", (0, 0, 0))
        yield shards, proxy
        proxy.shutdown()


def test_reading_goes_on_at_the_right_sample_or_gives_up(remote):
    shards, proxy = remote
    proxy.cuts = 3
    assert [sample.record.id for sample in shards.read(1, 10)] == list(map(str, range(2, 11)))
    assert proxy.cuts == 0
    proxy.cuts = 100
    with pytest.raises(UserError, match=r"gave up reading s3://\S+000000\.tar at image [1-6]"):
        list(shards.read(0, 11))
    assert proxy.cuts == 96


def test_training_through_dropped_connections_equals_training_from_disk(remote, shards, tmp_path):
    streamed, proxy = remote
    proxy.cuts = 2
    for name, source in (("remote", streamed), ("local", shards)):
        assert train(tiny_recipe("steps=1"), source, Store(tmp_path / name), CPU)
    weights, expected = (Checkpoint(tmp_path / name).tensors("model") for name in ("remote", "local"))
    assert proxy.cuts == 0 and all(weights[name].equal(expected[name]) for name in expected)


def test_a_run_holds_no_password_signature_or_local_path(command, clip_shards, capsys, monkeypatch):
    served = Path("served")
    shutil.copytree(clip_shards.url, served / "shards")
    assert train(tiny_recipe("steps=1"), clip_shards, Store(served / "first"), CPU)
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:SECRET@127.0.0.1:{server.server_port}"
        for steps in (1, 2):  # it resumes with a fresh signature
            shards = f"{url}/shards?sig=SECRET{steps}"
            init = f"{url}/first/checkpoints/step-00000001.safetensors?sig=SECRET{steps}"
            inputs = ["--shards", shards, "--val-shards", shards, "--init", init]
            assert command("train", "demo", *inputs, *tiny_options(f"steps={steps}")) == 0
        assert command("evaluate", init, "--shards", shards) == 0
        refusal = command("train", "demo", *inputs, *tiny_options("seed=5"))
        server.shutdown()
    assert "belongs to a different run" in refusal
    assert "SECRET" not in refusal + "".join(capsys.readouterr())
    files = [path for folder in (Path("out"), served / "first") for path in folder.rglob("*.*")]
    written = b"".join(bytes(path) + path.read_bytes() for path in files if path.is_file())
    assert b"step-00000002" in written and b"SECRET" not in written
    assert Path(clip_shards.url).parent.as_posix().encode() not in written
