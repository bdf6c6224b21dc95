"""Training from a web server, and what a run's files may say about where things were."""

from pathlib import Path

import pytest

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import Checkpoint, saved_names
from ovd_trainer.training.loop import train
from tests.trainer.samples import CPU, ENCODER, random_records, tiny_options, tiny_recipe, write_shards


def test_a_run_from_signed_addresses_holds_no_secret_or_path(command, web_server, tmp_path, capsys):
    shards = write_shards(tmp_path / "served/shards", random_records(3))
    first = Store(tmp_path / "served/first")
    assert train(tiny_recipe("steps=1"), shards, first, CPU)
    url = web_server(tmp_path / "served")
    sources = ["--shards", f"{url}/shards?sig=SECRET", "--val-shards", tmp_path / "served/shards"]
    arguments = ["train", "demo", *sources, "--out", "run", *tiny_options("steps=1"), "--init"]
    assert "SECRET" not in command(*arguments, f"{url}/missing.safetensors?sig=SECRET")
    assert command(*arguments, f"{url}/first/{saved_names(first)[0]}?sig=SECRET") == 0
    assert Checkpoint("run").header.init.endswith("step-00000001.safetensors")
    assert command("evaluate", "run", "--shards", f"{url}/shards?sig=SECRET", "--out", "run/scores") == 0
    files = [*Path("run").rglob("*.*"), Path(first.path(saved_names(first)[0]))]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"SECRET" not in written and bytes(tmp_path) not in written
    assert "SECRET" not in "".join(capsys.readouterr())


def test_two_revisions_of_one_repository_are_two_encoders(shards, tmp_path):
    assert train(tiny_recipe("steps=1"), shards, Store(tmp_path / "first"), CPU)
    newer = write_shards(tmp_path / "newer", random_records(2), encoder=ModelRef(ENCODER.name, "b" * 40))
    with pytest.raises(UserError, match=r"RN50 \(aaaaaaaa\), but .* has RN50 \(bbbbbbbb\)"):
        train(tiny_recipe(), newer, Store(tmp_path / "next"), CPU, init=str(tmp_path / "first"))
