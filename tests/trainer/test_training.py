import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import Checkpoint, saved_names
from ovd_trainer.recipe import OptimizerSettings
from ovd_trainer.training.loop import train
from ovd_trainer.training.optimizer import learning_rate
from tests.trainer.samples import CPU, random_records, tiny_options, tiny_recipe, write_shards

ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
LONG = ["steps=30", "run.checkpoint_every=4", "data.repeat_threshold=0.6"]


def curve(out, name="loss/total"):
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    return {event.step: event.value for event in events.Scalars(name)}


def start_and_signal(command, out, number):
    """Signal the command and its workers once it has saved a further checkpoint."""
    before, log = saved_names(Store(out)), out.with_suffix(".log")
    with log.open("w") as errors:
        process = subprocess.Popen(command, env=ON_CPU, stderr=errors, start_new_session=True)
    deadline = time.monotonic() + 300
    while saved_names(Store(out)) == before and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    os.killpg(process.pid, number)
    return process.wait(120), log.read_text()


@pytest.fixture(scope="module")
def short_run(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("short")
    assert train(tiny_recipe("run.checkpoint_every=1"), shards, Store(out), CPU)
    return out


def test_a_run_killed_then_stopped_has_the_losses_of_an_undisturbed_one(shards, tmp_path):
    train(tiny_recipe(*LONG), shards, Store(tmp_path / "calm"), CPU)
    copy, out = shutil.copytree(shards.url, tmp_path / "copy"), tmp_path / "rough"
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "ovd_trainer",
        "train",
        "demo",
        "--shards",
        copy,
        "--out",
        out,
    ]
    command += tiny_options(*LONG, "run.workers=2")

    assert start_and_signal(command, out, signal.SIGKILL)[0] == -signal.SIGKILL
    status, errors = start_and_signal(command, out, signal.SIGTERM)
    assert status == 143 and "Resuming from" in errors and "Traceback" not in errors
    assert Checkpoint(out).header.step == max(curve(out)) < 30
    imported = set(re.findall(r"^import time:.*\| +(\w+)", errors, re.MULTILINE))
    assert "torch" in imported and not imported & {"ray", "faiss", "ovd_pipeline", "open_clip"}

    assert train(tiny_recipe(*LONG), shards, Store(out), CPU)
    assert list(curve(out)) == list(range(1, 31))
    assert curve(out) == pytest.approx(curve(tmp_path / "calm"), rel=1e-4)


def test_two_ranks_give_the_gradients_and_scores_of_one(shards, tmp_path):
    # Three micro-batches a step, so that the ranks' shares are uneven. Without momentum or clipping, SGD's
    # change to the weights is the sum of the gradients.
    settings = ["batch=6", "steps=3", "negatives.shared_images=3"]
    settings += ["optimizer={kind: sgd, momentum: 0, clip_norm: null, lr: 0.001, warmup_steps: 0}"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", "--local-addr=127.0.0.1", "-m", "ovd_trainer", "train", "demo"]
    command += ["--shards", shards.url, "--val-shards", shards.url, "--out", tmp_path / "two"]
    subprocess.run(command + tiny_options(*settings), env=ON_CPU, check=True, timeout=600)
    train(tiny_recipe(*settings), shards, Store(tmp_path / "one"), CPU, shards)

    for name in ("loss/total", "optimizer/norm"):
        assert curve(tmp_path / "two", name) == pytest.approx(curve(tmp_path / "one", name), rel=1e-4)
    one, two = Checkpoint(tmp_path / "one"), Checkpoint(tmp_path / "two")
    for group in ("model", "bank", "history"):
        torch.testing.assert_close(two.tensors(group), one.tensors(group), rtol=1e-5, atol=1e-6)
    assert two.header.position == one.header.position
    first, second = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("one", "two"))
    assert [row["image_id"] for row in second] == [row["image_id"] for row in first] and len(first) == 110
    assert [row["score"] for row in second] == pytest.approx([row["score"] for row in first], abs=1e-4)


def test_it_learns(trained):
    assert json.loads((trained / "metrics.json").read_text())["bbox"]["AP50"] >= 0.8
    assert curve(trained, "bbox/AP50")[300] >= 0.8
    assert all(0 <= share <= 1 for share in curve(trained, "speed/data_wait_share").values())


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ovd_trainer.training.loop.learning_rate", lambda _, step, __: 1e30 if step == 2 else 1e-4
    )
    with pytest.raises(UserError, match=r"is nan at step 4.*step-00000002\.safetensors"):
        train(tiny_recipe("steps=9", "run.checkpoint_every=2"), shards, Store(tmp_path), CPU)
    assert all(weight.abs().max() < 100 for weight in Checkpoint(tmp_path).tensors("model").values())


def test_float16_has_the_loss_and_gradient_of_float32(shards, tmp_path):
    for precision in ("float16", "float32"):
        recipe = tiny_recipe("steps=1", "model.dropout=0", f"run.precision={precision}")
        train(recipe, shards, Store(tmp_path / precision), CPU)
    for name in ("loss/total", "optimizer/norm"):
        assert curve(tmp_path / "float16", name) == pytest.approx(curve(tmp_path / "float32", name), rel=0.02)


def test_an_overflow_in_float16_skips_the_step_and_lowers_the_scale_for_good(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("ovd_trainer.training.optimizer.FIRST_LOSS_SCALE", 2.0**40)
    weights = []
    for steps in (1, 2):
        train(tiny_recipe(f"steps={steps}", "run.precision=float16"), shards, Store(tmp_path), CPU)
        assert Checkpoint(tmp_path).tensors("optimizer")["loss_scale/scale"] == 2.0 ** (40 - steps)
        weights.append(Checkpoint(tmp_path).tensors("model"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert curve(tmp_path, "optimizer/skipped_share") == {1: 1, 2: 1}


def test_a_finished_run_is_left_alone_but_can_be_extended(shards, short_run, tmp_path):
    out = Store(shutil.copytree(short_run, tmp_path / "run"))
    assert saved_names(out) == [f"checkpoints/step-0000000{step}.safetensors" for step in (3, 4)]
    before = out.file_info(saved_names(out)[-1])
    assert train(tiny_recipe(), shards, out, CPU) and out.file_info(saved_names(out)[-1]) == before
    assert train(tiny_recipe("steps=5", "run.micro_batch=1"), shards, out, CPU)
    assert Checkpoint(out.url).header.step == 5


def test_another_run_never_takes_over_a_folder(shards, short_run, tmp_path):
    with pytest.raises(UserError, match=r"optimizer\.lr: was .*, now 0\.5"):
        train(tiny_recipe("optimizer.lr=0.5"), shards, Store(short_run), CPU)
    with pytest.raises(UserError, match=r"--shards: .* does not hold"):
        train(tiny_recipe(), write_shards(tmp_path, random_records(3)), Store(short_run), CPU)
    with pytest.raises(UserError, match="--init: was None"):
        train(tiny_recipe(), shards, Store(short_run), CPU, init=str(short_run))


def test_init_carries_over_weights_and_history_only(short_run, tmp_path):
    shards, out = write_shards(tmp_path / "shards", random_records(1, seed=5)), "memory://trainer-tests/tuned"
    train(tiny_recipe("steps=1", "optimizer.lr=0"), shards, Store(tmp_path), CPU, init=str(short_run))
    Store(out).write("copy.safetensors", (tmp_path / saved_names(Store(tmp_path))[0]).read_bytes())
    source, tuned = Checkpoint(short_run), Checkpoint(f"{out}/copy.safetensors")
    torch.testing.assert_close(tuned.tensors("model"), source.tensors("model"), rtol=0, atol=0)
    assert tuned.header.step == tuned.tensors("optimizer")["objectness.bias/step"] == 1
    assert tuned.history().images > source.history().images
    assert tuned.history().class_names == source.history().class_names
    with pytest.raises(UserError, match="does not fit the `model` settings"):
        train(tiny_recipe("model.width=64"), shards, Store(tmp_path / "wide"), CPU, init=str(short_run))


def test_text_encoders_are_never_mixed(short_run, tmp_path):
    other = write_shards(tmp_path, random_records(2), encoder=ModelRef("ViT-L-14", "b" * 40))
    with pytest.raises(UserError, match=r"trained with text encoder RN50.* has ViT-L-14"):
        train(tiny_recipe(), other, Store(tmp_path / "out"), CPU, init=str(short_run))
    with pytest.raises(UserError, match=r"needs text_encoder RN50.* embedded with ViT-L-14"):
        train(tiny_recipe("text_encoder=RN50"), other, Store(tmp_path / "out"), CPU)


def test_unusable_checkpoints_are_named(short_run, tmp_path):
    source, path = Checkpoint(short_run).url, tmp_path / "bad.safetensors"
    with safe_open(source, "pt") as file:
        newer = json.dumps(json.loads(file.metadata()["ovdkit"]) | {"format_version": 99})
    for metadata, message in (
        ({"ovdkit": newer}, "has format version 99"),
        (None, "is not an ovdkit checkpoint"),
    ):
        save_file(load_file(source), path, metadata)
        with pytest.raises(UserError, match=f"bad.safetensors {message}"):
            Checkpoint(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"bad\.safetensors is damaged"):
        Checkpoint(path)
    with pytest.raises(UserError, match="neither a checkpoint nor a training run"):
        Checkpoint(tmp_path)


def test_schedules():
    rates = [learning_rate(OptimizerSettings(), step, 80_000) for step in (0, 64_999, 65_000)]
    assert rates == pytest.approx([2e-4, 2e-4, 2e-5])
    cosine = OptimizerSettings(lr=1, schedule="cosine", warmup_steps=10)
    assert [learning_rate(cosine, step, 1000) for step in (0, 500, 999)] == pytest.approx(
        [0.1, 0.5, 0], abs=1e-4
    )
