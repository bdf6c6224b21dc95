"""`download`, against a server on loopback that misbehaves as real ones do."""

import hashlib
import io
import json
import random
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from ovd_manifests.errors import UserError
from ovd_manifests.settings import bundled_names
from ovd_pipeline.cli import app
from ovd_pipeline.datasets import transfers
from ovd_pipeline.datasets.spec import Download, load_spec
from tests.pipeline.helpers import boxes, coco, image_bytes, picture, read, write

NOISE = random.Random(0).randbytes(400_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        data = server.files.get(self.path.partition("?")[0].lstrip("/"))
        if data is None:
            return self.send_error(404)
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        is_partial = server.has_ranges and self.headers.get("If-Range") == tag
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if is_partial else 0
        server.starts.append(start)
        self.send_response(206 if is_partial else 200)
        self.send_header("ETag", tag)
        self.send_header("Content-Type", "text/html" if data.startswith(b"<html") else "application/zip")
        self.send_header("Content-Length", str(len(data) - start))
        if is_partial:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        self.wfile.write(data[: server.stops_at][start:][: server.most_at_once])

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    has_ranges = True
    stops_at = None  # no byte beyond this one is ever sent
    most_at_once = None

    def handle_error(self, *_):
        """A client that wants only the headers hangs up."""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(transfers, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {"set.zip": zipped({"set/a.bin": NOISE, "set/b.bin": b"b"})}
        server.starts = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(server, tmp_path):
    """Of a dataset with the one archive `set.zip`."""

    def run(*options, name="set.zip"):
        archive = {"url": f"{server.url}/{name}?sig=SECRET", "into": "{data}", "gives": "set"}
        manifest = write(tmp_path / "set.yaml", {"annotations": "{data}/set", "downloads": [archive]})
        return command(manifest, "--data", tmp_path / "data", *options)

    return run


def command(*arguments):
    return CliRunner().invoke(app, ["download", *map(str, arguments)], catch_exceptions=False).output


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def is_whole(tmp_path):
    return files_in(tmp_path / "data") == {"set/a.bin": NOISE, "set/b.bin": b"b"}


def test_a_bundled_dataset_is_readable_after_its_download_and_is_fetched_once(server, tmp_path):
    content = json.dumps(coco(images=1, objects=1))
    server.files = {
        "lvis_v1_val.json.zip": zipped({"lvis_v1_val.json": content}),
        "val2017.zip": zipped({"val2017/0.jpg": image_bytes(picture())}),
    }
    write(tmp_path / "coco/train2017/mine.jpg", "the user has these already")
    with pytest.raises(UserError, match=f"`ovd-pipeline download lvis_val --data {tmp_path}`"):
        read("lvis_val", data=tmp_path)
    command("lvis_val", "--data", tmp_path, "--mirror", server.url)
    assert boxes(read("lvis_val", data=tmp_path)[0]) == [("cup", (4, 6, 20, 24))]
    server.files = {}
    assert command("lvis_val", "--data", tmp_path, "--mirror", server.url).count("there already") == 3


@pytest.mark.parametrize("name", sorted(set(bundled_names("datasets")) - {"demo", "cc3m"}))
def test_bundled_archives_give_the_files_that_their_dataset_reads(name):
    spec = load_spec(name)
    assert all(isinstance(each, Download) for each in spec.downloads)
    given = [f"{each.into}/{each.gives}" for each in spec.downloads]
    needed = {spec.annotations, spec.lvis_val or spec.annotations, *spec.images}
    if name == "lvis_base":  # which inherits this folder, but has no image in it
        needed.remove("data/coco/val2017")
    assert all(any(f"{path}/".startswith(f"{each}/") for path in given) for each in needed)


def test_a_dataset_that_is_only_described_points_to_its_pages(tmp_path):
    with pytest.raises(UserError, match=r"(?s)cannot fetch it.*img2dataset"):
        command("cc3m", "--data", tmp_path)


def test_a_dry_run_gives_the_size_and_writes_nothing(download, tmp_path):
    said = download("--dry-run")
    assert "400kB" in said and "SECRET" not in said and not (tmp_path / "data").exists()


def test_dropped_connections_are_continued(server, download, tmp_path):
    server.most_at_once = 70_000
    download()
    assert is_whole(tmp_path) and server.starts[1:] == sorted(set(server.starts)) and len(server.starts) > 6


@pytest.mark.parametrize("change", ["nothing", "no ranges", "another file"])
def test_a_rerun_goes_on_from_the_same_files_bytes_only(server, download, tmp_path, change):
    right = server.files["set.zip"]
    if change == "another file":
        server.files["set.zip"] = zipped({"set/a.bin": NOISE[::-1], "set/b.bin": b"b"})
    server.stops_at = 200_000
    with pytest.raises(UserError, match="Rerun to resume") as error:
        download()
    assert "SECRET" not in str(error.value) and not (tmp_path / "data/set").exists()
    server.stops_at = None
    server.files["set.zip"] = right
    server.has_ranges = change != "no ranges"
    download()
    assert is_whole(tmp_path) and (server.starts[-1] > 0) == (change == "nothing")


def test_unpacking_that_was_stopped_is_finished_without_the_server(server, download, tmp_path, monkeypatch):
    def copy_one(source, target):
        monkeypatch.setattr(shutil, "copyfileobj", lambda *_: 1 / 0)
        target.write(source.read())

    monkeypatch.setattr(shutil, "copyfileobj", copy_one)
    with pytest.raises(ZeroDivisionError):
        download()
    monkeypatch.undo()
    server.files = {}
    download()
    assert is_whole(tmp_path)


def test_a_damaged_archive_is_fetched_afresh(server, download, tmp_path):
    right = server.files["set.zip"]
    server.files["set.zip"] = right[:1000] + b"flipped" + right[1007:]
    with pytest.raises(UserError, match=r"damaged.*afresh"):
        download()
    server.files["set.zip"] = right
    download()
    assert is_whole(tmp_path)


def test_again_adds_missing_files_and_replaces_none(download, tmp_path):
    mine = write(tmp_path / "data/set/b.bin", "my own")
    with pytest.raises(UserError, match=r"b\.bin is there already"):
        download("--again")
    assert mine.read_text() == "my own"
    mine.write_text("b")
    download("--again")
    assert is_whole(tmp_path)


def test_the_users_own_copy_is_unpacked_and_kept(server, download, tmp_path):
    write(tmp_path / "source/set/a.bin", NOISE)
    (tmp_path / "data").mkdir()
    with tarfile.open(tmp_path / "data/set.tar", "w") as tar:
        tar.add(tmp_path / "source/set", "set")
    download(name="set.tar")
    assert set(files_in(tmp_path / "data")) == {"set.tar", "set/a.bin"} and not server.starts


def test_a_full_disk_is_refused_before_the_first_byte(download, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=700_000))
    with pytest.raises(UserError, match=r"needs 800kB.*700kB are free"):
        download()
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"(?s)404.*--mirror"),
        (b"<html>Sign in", "web page"),
        (zipped({"../beside": b"x"}), "outside its folder"),
        (zipped({"other/a.bin": b"x"}), "did not hold"),
    ],
    ids=["absent", "a page", "reaching outside", "other files"],
)
def test_wrong_answers_are_named(server, download, tmp_path, content, message):
    server.files["set.zip"] = content
    with pytest.raises(UserError, match=message) as error:
        download()
    assert "SECRET" not in str(error.value) and not (tmp_path / "beside").exists()
