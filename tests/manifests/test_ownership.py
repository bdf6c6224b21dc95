import errno
import fcntl
import multiprocessing
import os
import signal
import time

import pytest

from ovd_manifests.errors import UserError
from ovd_manifests.ownership.claims import Claim, stake
from ovd_manifests.ownership.exclusive import exclusive_use
from ovd_manifests.ownership.layout import Layout
from ovd_manifests.ownership.results import Results
from ovd_manifests.store import Store

LAYOUT = Layout(r"saved/step-\d+", ("saved",))
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_rival_claims_cannot_both_stand(tmp_path):
    one, other = (Claim({"seed": seed}, {}, {}, {}) for seed in (0, 1))
    stake(Store(tmp_path), one)
    with pytest.raises(UserError, match="two different runs"):
        stake(Store(tmp_path), other)
    stake(Store(tmp_path), one)


def test_only_ovdkits_temporary_files_are_removed(tmp_path):
    store = Store(tmp_path)
    own = [f"saved/.ovd-{'0' * 32}.partial", f"saved/step-1.{'a' * 32}.partial"]
    others = ["saved/notes.partial", f"saved/train.zip.{'a' * 32}.partial"]
    for name in own + others:
        store.write(name, b"")
    LAYOUT.remove_temporary_files(store)
    assert store.names("saved") == others


def test_the_longest_name_can_be_written(tmp_path):
    Results(Store(tmp_path), []).write("a" * 255, b"whole")
    assert (tmp_path / ("a" * 255)).read_bytes() == b"whole"


def test_results_replace_only_themselves(tmp_path):
    store = Store(tmp_path / "out")
    results = Results(store, ["a"])
    assert not store.exists()
    results.write("a", b"first")
    with Results(store, ["a"]).create("a") as file:
        file.write(b"second")
    assert store.read("a") == b"second" and len(store.names(".ovdkit")) == 1

    store.write("a", b"edited")
    for attempt in (
        lambda: Results(store, ["a"], released=lambda *_: True),
        lambda: results.write("a", b"third"),
        lambda: results.remove("a"),
    ):
        with pytest.raises(UserError, match="out/a is in the way"):
            attempt()
    assert store.read("a") == b"edited"


@pytest.mark.parametrize("make", [os.mkdir, lambda path: path.symlink_to("nowhere")])
def test_a_folder_or_link_is_not_a_result(tmp_path, make):
    make(tmp_path / "a")
    with pytest.raises(UserError, match="in the way"):
        Results(Store(tmp_path), ["a"], released=lambda *_: True)


def test_exclusive_use_refuses_others_files_before_it_writes(tmp_path):
    store = Store(tmp_path)
    store.write("saved/step-1", b"old")
    with pytest.raises(UserError, match="step-1 is in the way"), exclusive_use(store, LAYOUT):
        pass
    assert store.names() == ["saved"]
    with exclusive_use(store, LAYOUT, released=lambda out, name: out.read(name) == b"old") as owner:
        owner.check()
        with pytest.raises(UserError, match="in use"), exclusive_use(store, LAYOUT):
            pass


def test_the_lock_ends_with_its_process_though_a_child_lives_on(tmp_path):
    store, children = Store(tmp_path), FORK.SimpleQueue()

    def hold():
        with exclusive_use(store, LAYOUT):
            if child := os.fork():
                children.put(child)
            time.sleep(60)

    holder = FORK.Process(target=hold)
    holder.start()
    child = children.get()
    try:
        with pytest.raises(UserError, match=f"in use .*process {holder.pid}"), exclusive_use(store, LAYOUT):
            pass
        holder.kill()
        holder.join()
        with exclusive_use(store, LAYOUT) as owner:
            owner.check()
    finally:
        holder.kill()
        os.kill(child, signal.SIGKILL)


def test_without_locks_the_older_run_stops(tmp_path, monkeypatch):
    def lockf(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "lockf", lockf)
    with exclusive_use(Store(tmp_path), LAYOUT) as older:
        monkeypatch.setattr("ovd_manifests.ownership.exclusive._locked_here", set())  # as in another process
        with exclusive_use(Store(tmp_path), LAYOUT) as newer:
            newer.check()
        monkeypatch.undo()
        with pytest.raises(UserError, match="taken by another run"):
            older.check()
