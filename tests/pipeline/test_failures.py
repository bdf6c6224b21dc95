"""Whatever goes wrong, a run ends complete, or with a clear error that a rerun puts right."""

import errno
import multiprocessing
import os
import random
import signal
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from ovd_manifests.errors import UserError
from ovd_manifests.ownership.claims import Claim
from ovd_manifests.store import Store
from ovd_pipeline.engine import failures
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.task import Task
from ovd_pipeline.reports.verify import verify_output
from tests.pipeline.helpers import InlineRunner, coco, run, write_coco

KILLS = int(os.environ.get("OVD_TEST_KILLS", "8"))
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    """The job as a function of its folder, its undisturbed manifest, and its duration in a child process."""
    folder, threads = tmp_path_factory.mktemp("job"), torch.get_num_threads()
    start_job = partial(run, write_coco(folder / "set", coco(6, objects=3)), overrides=tiny)
    manifest, start = start_job(folder / "out"), time.monotonic()
    in_child(start_job, folder / "timed").join()
    yield start_job, manifest, time.monotonic() - start
    torch.set_num_threads(threads)


def in_child(function, *arguments):
    child = FORK.Process(target=function, args=arguments)
    child.start()
    return child


def assert_same(out, manifest, expected):
    assert (manifest.files, manifest.counts) == (expected.files, expected.counts)
    assert "intact" in verify_output(Store(out))
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert found == {"manifest.json", *manifest.files}


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_at_any_moment_loses_and_doubles_nothing(job, tmp_path, seed):
    start_job, expected, duration = job
    child = in_child(start_job, tmp_path)
    time.sleep(duration * (seed + random.Random(seed).random()) / KILLS)
    child.kill()
    child.join()
    store, runner = Store(tmp_path), InlineRunner()
    whole = {name: store.file_info(name) for name in expected.files if store.exists(name)}
    assert whole.items() <= expected.files.items()
    assert_same(tmp_path, start_job(tmp_path, runner=runner), expected)
    assert not any(
        f"captions/{unit:06d}.parquet" in whole for stage, unit in runner.ran if stage == "captions"
    )


def test_two_runs_on_one_folder(job, tmp_path):
    start_job, expected, _ = job
    children = [in_child(start_job, tmp_path) for _ in range(2)]
    for child in children:
        child.join()
    assert 0 in [child.exitcode for child in children]
    assert_same(tmp_path, start_job(tmp_path), expected)


@pytest.mark.parametrize("writes", [1, 5, 16, 24])
def test_a_full_disk(job, tmp_path, monkeypatch, writes):
    start_job, expected, _ = job
    room = iter(range(writes))

    def fsync(_descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"cannot write .*No space left"):
        patch.setattr(os, "fsync", fsync)
        start_job(tmp_path)
    assert_same(tmp_path, start_job(tmp_path), expected)


class Fragile:
    """Dies on its first try at unit 1, on every try at unit 3, and refuses unit 4."""

    def __init__(self, folder, hardware):
        self.folder = folder

    def __call__(self, unit):
        if unit == 4:
            raise UserError("unit 4 is wrong")
        if unit == 3 or (unit == 1 and not (self.folder / "died").exists()):
            (self.folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return Receipt({}, {"unit": unit})


def test_lost_workers_are_replaced_but_not_for_ever(runner, tmp_path, monkeypatch):
    task = Task(
        "test", "units", [1] * 5, partial(Fragile, tmp_path), Ledger(Store(tmp_path), Claim({}, {}, {}, {}))
    )
    runner.run(task, [0, 1, 2])
    assert [receipt.counts["unit"] for receipt in task.receipts()] == [0, 1, 2]
    with pytest.raises(UserError, match=r"^unit 4 is wrong$"):
        runner.run(task, [4])
    monkeypatch.setattr(failures, "MAX_CRASHES", 2)
    with pytest.raises(UserError, match="keep dying on unit 3"):
        runner.run(task, [3])


class DecodeOnly:
    """Stands in for a stage, with a decoder that one image kills."""

    def __init__(self, context, hardware):
        from ovd_pipeline.datasets.loading import Loader

        def deadly(loader, planned, read=Loader._read):
            if planned.record.id == "deadly":
                os.kill(os.getpid(), signal.SIGKILL)
            return read(loader, planned)

        self.context = context
        Loader._read = deadly

    def __call__(self, unit):
        loader, crashers = self.context.loader, self.context.crashers()
        loaded = [loader.load(image, crashers) for image in self.context.images_to_shard(unit)]
        return Receipt({}, skips=[skip for each in loaded for skip in each.skips])


def test_an_image_that_always_crashes_its_worker_is_skipped(runner, tiny, tmp_path):
    content = coco(2, objects=1)
    content["images"][1]["id"] = content["annotations"][1]["image_id"] = "deadly"

    class Crashing(InlineRunner):
        def run(self, task, units):
            if task.name == "shards":
                context = task.build.args[-1]
                runner.run(replace(task, name="decode", build=partial(DecodeOnly, context)), units)
            super().run(task, units)

    manifest = run(
        write_coco(tmp_path / "set", content), tmp_path / "out", tiny, Crashing(), with_captions=False
    )
    assert [manifest.counts[key] for key in ("images", "skipped_images", "skipped_objects")] == [1, 1, 1]
