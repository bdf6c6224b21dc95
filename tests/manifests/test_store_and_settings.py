import pytest

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import read_manifest
from ovd_manifests.settings import Settings, read_yaml, resolve
from ovd_manifests.store import Store


class Inner(Settings, frozen=True):
    rate: float = 1


class Outer(Settings, frozen=True):
    text: str = ""
    sizes: tuple[int, ...] = ()
    inner: Inner = Inner()


@pytest.mark.parametrize("folder", ["plain", "a [1]*::b é"])
def test_a_file_appears_whole_or_not_at_all(tmp_path, folder):
    store = Store(tmp_path / folder)
    with pytest.raises(RuntimeError), store.create("a/b") as file:
        file.write(b"half")
        assert store.sizes("a") == {}
        raise RuntimeError
    assert store.entries("a") == []
    info = store.write("a/b", b"whole")
    with store.create("a/b", replace=False) as file:
        file.write(b"late")
    assert (store.file_info("a/b"), (tmp_path / folder / "a/b").read_bytes()) == (info, b"whole")
    store.remove_folder("a")
    assert store.entries() == []


def test_overrides_are_typed_and_text_stays_text():
    overrides = ["text=no: #1 = {x}", "sizes=[1, 2]", "inner.rate=1e-3"]
    assert resolve(Outer, {}, overrides, "test") == Outer("no: #1 = {x}", (1, 2), Inner(0.001))


@pytest.mark.parametrize(
    ("override", "message"),
    [("inner.rat=1", "'inner.rat'.*rate"), ("inner.rate=x", "inner.rate"), ("x", "key=value")],
)
def test_bad_overrides_are_named(override, message):
    with pytest.raises(UserError, match=message):
        resolve(Outer, {}, [override], "test")


def test_extends(tmp_path):
    (tmp_path / "a.yaml").write_text("text: a\ninner: {rate: 2}")
    (tmp_path / "b.yaml").write_text("\ufeffextends: a.yaml\r\ntext: b\r\n")
    assert read_yaml(tmp_path / "b.yaml", "datasets") == {"text": "b", "inner": {"rate": 2}}
    (tmp_path / "a.yaml").write_text("extends: b.yaml")
    with pytest.raises(UserError, match="extends itself"):
        read_yaml(tmp_path / "b.yaml", "datasets")


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        read_manifest(Store(tmp_path))
