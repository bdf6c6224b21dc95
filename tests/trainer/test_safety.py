"""Nothing of a user's is lost, and no damage goes unnoticed."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import BEST, Checkpoint, saved_names
from ovd_trainer.training.loop import train
from tests.trainer.samples import CPU, tiny_options, tiny_recipe


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(path, data=b"mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def flip(path, place, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[place] ^= 1 << bit
    Path(path).write_bytes(data)


@pytest.fixture(scope="module")
def two_checkpoints(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    assert train(tiny_recipe("steps=2", "run.checkpoint_every=1"), shards, Store(out), CPU)
    return out


@pytest.mark.parametrize(
    ("name", "mine"),
    [
        ("train", "metrics.json"),
        ("train", "results.json"),
        ("train", "checkpoints/step-00000001.safetensors"),
        ("train", "tensorboard"),
        ("evaluate", "metrics.json"),
        ("evaluate", "results.json"),
        ("objectness", "objectness.png"),
        ("detect", "detections.json"),
        ("detect", "photo.boxes.jpg"),
    ],
)
def test_a_users_file_is_never_replaced(command, trained, clip_shards, name, mine):
    Image.new("RGB", (9, 9)).save("photo.png")
    put(f"own/{mine}")
    arguments = {
        "train": ["demo", "--shards", clip_shards.url, "--val-shards", clip_shards.url, *tiny_options()],
        "detect": [trained, "photo.png", "--query", "red"],
    }.get(name, [trained, "--shards", clip_shards.url])
    assert f"own/{mine} is in the way" in command(name, *arguments, "--out", "own")
    assert contents("own") == {Path("own", mine): b"mine"}


def test_a_checkpoint_that_the_user_named_best_is_theirs(clip_shards, tmp_path):
    for keep_best in (False, True):
        out = Store(tmp_path / str(keep_best))
        assert train(tiny_recipe("steps=1", f"keep_best={keep_best}"), clip_shards, out, CPU)
        chosen = out.read(saved_names(out)[0])
        out.write(BEST, chosen)
        longer = tiny_recipe("steps=2", f"keep_best={keep_best}")
        if keep_best:
            with pytest.raises(UserError, match=r"best\.safetensors is in the way"):
                train(longer, clip_shards, out, CPU, clip_shards)
        else:
            assert train(longer, clip_shards, out, CPU)
        assert out.read(BEST) == chosen


def test_training_leaves_other_files_alone(shards, tmp_path):
    for name in ("checkpoints/old.zip.partial", "checkpoints/step-1.safetensors", "checkpoints/a.partial/b"):
        put(tmp_path / name)
    before = contents(tmp_path)
    assert train(tiny_recipe("steps=3", "run.checkpoint_every=1"), shards, Store(tmp_path), CPU)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("name", ["evaluate", "objectness", "detect"])
def test_earlier_results_are_replaced(command, trained, clip_shards, name):
    Image.new("RGB", (9, 9)).save("photo.png")
    arguments = ["photo.png", "--query", "red"] if name == "detect" else ["--shards", clip_shards.url]
    for _ in range(2):
        assert command(name, trained, *arguments, "--out", "own") == 0


def test_a_second_trainer_is_refused(shards, tmp_path):
    options = tiny_options("steps=100000", "run.checkpoint_every=100000")
    arguments = [sys.executable, "-m", "ovd_trainer", "train", "demo", "--shards", shards.url]
    with subprocess.Popen([*arguments, "--out", tmp_path, *options], stderr=subprocess.DEVNULL) as first:
        try:
            while not (tmp_path / "tensorboard").exists() and first.poll() is None:
                time.sleep(0.05)
            with pytest.raises(UserError, match=f"in use by another run .process {first.pid}"):
                train(tiny_recipe("seed=1"), shards, Store(tmp_path), CPU)
        finally:
            first.kill()
    assert train(tiny_recipe("seed=1", "steps=1"), shards, Store(tmp_path), CPU)


@settings(max_examples=25)
@given(share=st.floats(0, 1, exclude_max=True), in_header=st.booleans(), bit=st.integers(0, 7))
def test_a_flipped_bit_is_noticed_or_harmless(two_checkpoints, tmp_path_factory, share, in_header, bit):
    whole = Checkpoint(two_checkpoints)
    path = Path(shutil.copy(whole.url, tmp_path_factory.getbasetemp() / "flipped.safetensors"))
    length = int.from_bytes(path.read_bytes()[:8], "little") if in_header else path.stat().st_size
    flip(path, int(share * length), bit)
    try:
        opened = Checkpoint(path)
    except UserError as error:
        assert "flipped.safetensors" in str(error)
    else:  # only the checksum's own name can change unnoticed
        assert b'\\"checksum\\"' not in path.read_bytes() and opened.header == whole.header


def test_a_damaged_checkpoint_falls_back_to_the_one_before(two_checkpoints, shards, tmp_path, capsys):
    out = Store(shutil.copytree(two_checkpoints, tmp_path / "run"))
    first, latest = map(out.path, saved_names(out))
    whole = Path(latest).read_bytes()
    flip(latest, -100)
    assert Checkpoint(out.url).header.step == 1
    assert f"{latest} is damaged: wrong checksum. Using {first}" in capsys.readouterr().err
    assert train(tiny_recipe("steps=2", "run.checkpoint_every=1"), shards, out, CPU)
    assert Path(latest).read_bytes() == whole

    for path in (first, latest):
        flip(path, -100)
    with pytest.raises(UserError, match=r"00000002\.safetensors is damaged"):
        train(tiny_recipe("steps=2"), shards, out, CPU)


@pytest.mark.parametrize("name", ["shards/000000.tar", "prompts.npy", "classes.parquet"])
@pytest.mark.parametrize("verb", ["train", "evaluate"])
def test_a_changed_byte_in_the_shards_is_noticed(command, trained, clip_shards, verb, name):
    shutil.copytree(clip_shards.url, "copy")
    flip(f"copy/{name}", Path("copy", name).stat().st_size // 2)
    arguments = ["demo", *tiny_options()] if verb == "train" else [trained]
    assert f"copy/{name} is truncated or damaged" in command(verb, *arguments, "--shards", "copy")
    assert not list(Path().glob("out/*/checkpoints/*")) + list(Path().glob("out/*/metrics.json"))


def test_a_full_disk_between_checkpoints_gets_a_message(command, shards, monkeypatch):
    def fill_disk(*_):
        (events,) = Path("run/tensorboard").iterdir()
        events.unlink()
        events.symlink_to("/dev/full")
        return 0.0

    monkeypatch.setattr("ovd_trainer.training.loop.learning_rate", fill_disk)
    message = command("train", "demo", "--shards", shards.url, "--out", "run", *tiny_options())
    assert message.startswith("error: cannot write run/tensorboard/") and os.strerror(errno.ENOSPC) in message
