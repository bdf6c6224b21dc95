"""Sharing work out: among cores and GPUs, among the parts of an array, and past a faulty GPU."""

import os
import subprocess
import sys
import uuid
from functools import partial
from pathlib import Path
from time import sleep

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovd_manifests.errors import UserError
from ovd_manifests.ownership.claims import Claim
from ovd_manifests.store import Store
from ovd_pipeline.engine.failures import Failures
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.parts import Part, run_share
from ovd_pipeline.engine.resources import ONE_CORE, Hardware, Needs, share_out
from ovd_pipeline.engine.runner import Runner
from ovd_pipeline.engine.task import Task, what_ran
from tests.pipeline.helpers import InlineRunner, write

GIB = 1 << 30


def task_of(folder, name, units, build, **options):
    return Task(name, "units", [1] * units, build, Ledger(Store(folder), Claim({}, {}, {}, {})), **options)


def test_a_task_without_a_model_gets_every_core():
    nodes = [{"CPU": 16, "GPU": 1, "memory": 64 * GIB}, {"CPU": 8, "memory": 2 * GIB}]
    assert share_out(nodes, Needs()) == Hardware(gpus=1, threads=16, workers=1)
    assert share_out(nodes, Needs(), per_gpu=3) == Hardware(gpus=1, threads=5, workers=3)
    assert share_out(nodes, Needs(), per_gpu=99) == Hardware(gpus=1, threads=1, workers=16)
    assert share_out(nodes, ONE_CORE, threads=8) == Hardware(gpus=0, threads=1, workers=16 + 4)
    assert share_out(nodes, Needs(gpu=False)) == Hardware(gpus=0, threads=4, workers=4 + 1)


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 6), max_size=6).map(lambda cuts: [0, *sorted(cuts), 6]),
    st.integers(2, 8).flatmap(lambda parts: st.permutations(range(1, parts + 1))),
)
def test_parts_in_any_order_do_each_unit_once_and_after_what_it_reads(cuts, order):
    folder = f"memory://{uuid.uuid4().hex}"

    def units_read(unit):
        return range(cuts[unit], cuts[unit + 1])

    def second_stage(unit):
        assert set(first.unfinished()).isdisjoint(units_read(unit))
        return Receipt({})

    first = task_of(folder, "first", 6, lambda _: lambda _: Receipt({}))
    second = task_of(folder, "second", len(cuts) - 1, lambda _: second_stage, reads=(first, units_read))
    runner = InlineRunner()
    are_finished = [run_share(runner, [first, second], Part(number, len(order))) for number in order]
    assert are_finished[-1] and len(runner.ran) == len(set(runner.ran)) == 6 + len(cuts) - 1


def test_a_unit_that_fails_everywhere_is_blamed_instead_of_the_gpus():
    failures = Failures("captions", workers=8)
    for gpu in "abcde":
        failures.record(gpu, 7)
        assert failures.choose_unit(gpu, [7, 8]) == 8 and not failures.is_faulty(gpu)
    with pytest.raises(UserError, match="keep dying on unit 7"):
        failures.record("f", 7)


def test_the_last_gpu_does_not_get_to_fail_at_every_unit():
    failures = Failures("captions", workers=1)
    units = list(range(300))
    with pytest.raises(UserError, match=r"no GPU is left that works.*illegal memory access"):
        for _ in range(6):
            failures.record_success("a", None)
            failures.record("a", failures.choose_unit("a", units), "illegal memory access")


def test_when_no_gpu_can_start_the_run_ends_at_once_with_the_reason():
    failures = Failures("captions", workers=2)
    failures.record("a", None, "the driver is too old")
    with pytest.raises(UserError, match=r"^captions: the driver is too old$"):
        failures.record("b", None, "the driver is too old")


class Bypassed:
    def ran(self):
        return {"graphs": "failed"}

    def notices(self):
        return ["going on without graphs"]


class OnGpus:
    """GPU 0 fails at every unit. The other waits until it has done so three times."""

    fast_paths = Bypassed()

    def __init__(self, folder, hardware):
        self.folder = folder

    def __call__(self, unit):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
            write(self.folder / f"failed-{os.getpid()}", "")
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nmore")
        while len(list(self.folder.glob("failed-*"))) < 3:
            sleep(0.1)
        sleep(1)
        return Receipt({}, {"configured": fsspec.config.conf["example"]["number"]})


def run_on_two_gpus(folder):
    with Runner() as runner:
        for name, units in (("first", 8), ("second", 2)):
            task = task_of(folder, name, units, partial(OnGpus, folder))
            runner.run(task, range(units))
            assert [receipt.counts for receipt in task.receipts()] == [{"configured": 7}] * units
            assert what_ran({name: task.receipts()}) == {name: {"graphs": ["failed"]}}


def test_a_faulty_gpu_is_left_out_and_workers_read_fsspecs_settings(tmp_path):
    """On a real Ray that is told of two GPUs, which the stage never touches."""
    write(tmp_path / ".config/fsspec/example.json", {"example": {"number": 7}})
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "CUDA_"))}
    environment |= {"HOME": str(tmp_path), "RAY_OVERRIDE_RESOURCES": '{"GPU": 2, "CPU": 2}'}
    program = f"from tests.pipeline.test_engine import *; run_on_two_gpus(Path({str(tmp_path)!r}))"
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("going on without GPU 0 of 127.0.0.1: RuntimeError: CUDA error: unc") == 1
    assert result.stderr.count("going on without graphs") == 2
    assert len(list(tmp_path.glob("failed-*"))) == 3
