import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovd_manifests.arrays import array_bytes, read_array
from ovd_manifests.checked import CheckedStore
from ovd_manifests.checksums import BLOCK, FileInfo
from ovd_manifests.corpus import Corpus
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import damaged_files, read_manifest
from ovd_manifests.shards import read_shard
from ovd_manifests.store import Store

DATA = np.random.default_rng(0).bytes(2 * BLOCK + 5)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("has_blocks", [True, False])
@given(at=st.sampled_from([0, BLOCK - 1, BLOCK, 2 * BLOCK, len(DATA) - 1]), cut=st.booleans())
def test_no_changed_byte_is_handed_over(tmp_path, has_blocks, at, cut):
    info = Store(tmp_path).write("a", DATA)
    store = CheckedStore(tmp_path, {"a": info if has_blocks else FileInfo(info.size, info.sha256)})
    assert store.read("a") == DATA
    store.write("a", DATA[:at] if cut else flipped(DATA, at))
    received = b""
    with pytest.raises(UserError, match="/a is truncated or damaged"), store.open("a") as file:
        while part := file.read(300_000):
            received += part
    assert DATA.startswith(received) and len(received) <= at


def test_a_mapped_array_is_checked(tmp_path):
    data = array_bytes(np.ones(100, np.float16))
    store = CheckedStore(tmp_path, {"a.npy": Store(tmp_path).write("a.npy", data)})
    assert read_array(store, "a.npy").sum() == 100
    store.write("a.npy", flipped(data, 200))
    with pytest.raises(UserError, match=r"a\.npy is truncated or damaged"):
        read_array(store, "a.npy")


def test_a_released_shard_or_corpus_that_is_damaged_at_its_end_gives_nothing(released, monkeypatch):
    monkeypatch.setattr("ovd_manifests.checked._learnt", {})
    for path in (released / "shards/shards/000000.tar", released / "corpus/embeddings.npy"):
        path.write_bytes(flipped(path.read_bytes(), path.stat().st_size - 1))
    store = CheckedStore(released / "shards", read_manifest(Store(released / "shards")).files)
    with pytest.raises(UserError, match=r"000000\.tar is truncated or damaged"):
        next(read_shard(store, "shards/000000.tar", 2))
    with pytest.raises(UserError, match=r"embeddings\.npy is truncated or damaged"):
        _ = Corpus(Store(released / "corpus")).embeddings


class Signed(SimpleHTTPRequestHandler):
    """Python's own server, which knows no ranges, here without listings and with a signature."""

    def send_head(self):
        is_allowed = self.path.endswith("?sig=SECRET") and not self.path.partition("?")[0].endswith("/")
        return super().send_head() if is_allowed else self.send_error(403)

    def log_message(self, *_):
        pass


def test_an_output_is_read_from_a_web_server(released):
    files = read_manifest(Store(released / "shards")).files
    files["a b#.bin"] = Store(released / "shards").write("a b#.bin", DATA)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Signed, directory=released)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:SECRET@127.0.0.1:{server.server_port}/shards?sig=SECRET"
        store = CheckedStore(url, files)
        assert read_manifest(store).shards == {"shards/000000.tar": 2}
        assert damaged_files(store, files | {"gone": FileInfo(1, "")}) == {"gone": "missing"}
        assert len(list(read_shard(store, "shards/000000.tar", 2))) == 2 and store.read("a b#.bin") == DATA
        with pytest.raises(UserError, match=r"cannot reach .*403") as refusal:
            read_manifest(Store(url + "ISH"))
        assert "SECRET" not in str(refusal.value) + store.show("a")
        with pytest.raises(UserError, match="cannot write"):
            store.write("a", b"")
        server.shutdown()
