"""Running a task's units on Ray. No other module imports it."""

import gc
import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from joblib import cpu_count
from tqdm import tqdm

from ovd_manifests.cli import GC_THRESHOLD
from ovd_manifests.errors import GpuError, UserError
from ovd_pipeline.engine.failures import Failures
from ovd_pipeline.engine.resources import Hardware, Needs, share_out
from ovd_pipeline.engine.task import Task
from ovd_pipeline.engine.worker import Worker

PATIENCE = 180  # seconds, for a cluster to start or to find room
_NODE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # by default, any other busy process starves the workers
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # glibc would hand each large tensor back to the kernel, and then fault its pages in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


class _Actor(Worker):
    def __init__(self) -> None:
        os.environ["HOME"] = os.environ.get("OVD_HOME", str(Path.home()))  # for model caches and credentials
        gc.set_threshold(GC_THRESHOLD)

    def find_gpu(self) -> str | None:
        """Returns once the cluster has found room for this worker: with its GPU's name, if it has one."""
        import ray

        numbers = ray.get_gpu_ids()
        return f"GPU {numbers[0]} of {ray.util.get_node_ip_address()}" if numbers else None


class Runner(ExitStack):
    """A context that starts a private Ray, or joins the cluster at `address`, when first needed."""

    def __init__(
        self,
        address: str | None = None,
        workers: int | None = None,
        threads: int | None = None,
        nodes: int = 0,
        per_gpu: int = 1,
    ) -> None:
        """With `nodes`, a cluster that is still starting is waited for, until it has that many."""
        super().__init__()
        self.address = None if address == "local" else address
        self.workers = workers
        self.threads = threads
        self.per_gpu = per_gpu
        self.nodes = nodes if self.address else 0

    @cached_property
    def _crew(self) -> "_Crew":
        ray = _connect(self.address, wait=bool(self.nodes)) if self.address else _start_local(self)
        crew = _Crew(ray)
        self.callback(crew.dismiss if self.address else ray.shutdown)  # see `cli.main`
        if not _wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) >= self.nodes):
            raise UserError(f"the cluster at {self.address} did not reach {self.nodes} nodes in {PATIENCE} s")
        return crew

    @cached_property
    def hardware(self) -> Hardware:
        """For a task that runs a model."""
        return self.hardware_for(Needs())

    def hardware_for(self, needs: Needs) -> Hardware:
        return share_out(self._nodes, needs, self.threads, self.per_gpu)

    @cached_property
    def _nodes(self) -> list[dict[str, float]]:
        """As they were at first, so that a run that loses its GPUs does not go on without them."""
        alive = [node["Resources"] for node in self._crew.ray.nodes() if node["Alive"]]
        if not (nodes := [node for node in alive if node.get("CPU")]):
            raise UserError(f"the cluster at {self.address} has no node with a processor to work on")
        return nodes

    def run(self, task: Task, units: Sequence[int]) -> None:
        """Finish these units, replacing workers that die and leaving out faulty GPUs, or raise."""
        if not units:
            return
        hardware = self.hardware_for(task.needs)
        done = sum(task.sizes) - sum(task.sizes[unit] for unit in units)
        bar = tqdm(desc=task.name, total=sum(task.sizes), initial=done, unit=f" {task.noun}", smoothing=0)
        with bar:
            for unit in _Shift(self._crew, task, hardware, units).run(self.workers or hardware.workers):
                bar.update(task.sizes[unit])


class _Crew:
    """The workers that outlast a task."""

    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self.idle: list[Any] = []
        self.idle_resources: dict[str, float] = {}
        self.guards: list[Any] = []  # each does nothing but hold a faulty GPU, so that no other is given it

    def hire(self, hardware: Hardware) -> Any:
        resources = {"num_cpus": hardware.threads, "num_gpus": hardware.gpus / hardware.workers}
        while self.idle and resources != self.idle_resources:
            self.ray.kill(self.idle.pop())
        self.idle_resources = resources
        return self.idle.pop() if self.idle else self.ray.remote(**resources)(_Actor).remote()

    def dismiss(self) -> None:
        for worker in (*self.idle, *self.guards):
            self.ray.kill(worker)


class _Shift:
    """One task's units on their way through the workers. Each worker finds room, loads, and then works."""

    def __init__(self, crew: _Crew, task: Task, hardware: Hardware, units: Sequence[int]) -> None:
        self.crew = crew
        self.ray = crew.ray
        self.task = crew.ray.put(task)
        self.hardware = hardware
        self.waiting = list(units)
        self.failures = Failures(task.name, self._room())
        self.calls: dict[Any, tuple[Any, int | None]] = {}  # each one's worker, and its unit if it has one
        self.gpus: dict[Any, str | None] = {}  # of the workers that have found room
        self.ready: list[Any] = []
        self.said: set[str] = set()

    def run(self, most_workers: int) -> Iterator[int]:
        """Gives each unit as it is finished."""
        left = len(self.waiting)
        try:
            for _ in range(min(most_workers, self._room(), left)):
                self._hire()
            while left:
                self._hand_out_units()
                if (unit := self._settle(self._next_answer())) is not None:
                    left -= 1
                    yield unit
        finally:
            self.crew.idle += self.ready
            for worker, _ in self.calls.values():  # unless the task has failed, these are still starting
                self.ray.kill(worker)

    def _room(self) -> int:
        return max(1, self.hardware.workers - (len(self.crew.guards) if self.hardware.gpus else 0))

    def _hire(self) -> None:
        worker = self.crew.hire(self.hardware)
        self.calls[worker.find_gpu.remote()] = worker, None

    def _hand_out_units(self) -> None:
        while self.ready and self.waiting:
            worker = self.ready.pop()
            unit = self.failures.choose_unit(self.gpus[worker], self.waiting)
            self.waiting.remove(unit)
            self.calls[worker.work.remote(unit, self.failures.crashes[unit] > 0)] = worker, unit

    def _next_answer(self) -> Any:
        deadline = time.monotonic() + PATIENCE
        while not (answered := self.ray.wait(list(self.calls), timeout=1)[0]):
            if not self.gpus and time.monotonic() > deadline:
                raise UserError(f"the cluster had no room for a worker in {PATIENCE} s; rerun to continue")
        return answered[0]

    def _settle(self, call: Any) -> int | None:
        """Act on a call's outcome. Gives its unit, if that is now finished."""
        worker, unit = self.calls.pop(call)
        try:
            result = self.ray.get(call)
        except self.ray.exceptions.RayError as error:
            self._replace(worker, unit, error)
            return None
        if worker not in self.gpus:
            self._admit(worker, result)
            return None
        for notice in result:
            self._say(notice)
        self.failures.record_success(self.gpus[worker], unit)
        self.ready.append(worker)
        return unit

    def _admit(self, worker: Any, gpu: str | None) -> None:
        if self.failures.is_faulty(gpu) and self._room() > 1:
            self._say(f"going on without {gpu}: {self.failures.reasons[gpu]}")
            self.crew.guards.append(worker)
            if len(self.calls) + len(self.ready) < self._room():
                self._hire()
        else:
            self.gpus[worker] = gpu
            self.calls[worker.load.remote(self.task, self.hardware)] = worker, None

    def _replace(self, worker: Any, unit: int | None, error: Any) -> None:
        """A worker that died or whose GPU failed gets a successor. Any other error ends the task."""
        self.ray.kill(worker)
        cause = error.cause if isinstance(error, self.ray.exceptions.RayTaskError) else None
        if cause and not isinstance(cause, GpuError):
            raise UserError(str(cause)) if isinstance(cause, UserError | OSError) else error
        self.failures.record(self.gpus.pop(worker, None), unit, str(cause) if cause else None)
        if unit is not None:
            self.waiting.insert(0, unit)
        self._hire()

    def _say(self, notice: str) -> None:
        if notice not in self.said:
            self.said.add(notice)
            tqdm.write(notice, file=sys.stderr)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value


def _private_home(stack: ExitStack) -> dict[str, str]:
    """Ray probes cloud metadata addresses at start-up, unless its home holds this file."""
    # Not TMPDIR, which is often too long for the sockets that Ray puts below it.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    home = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="ovd-", dir=parent, ignore_cleanup_errors=True)
    )
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": home,
        "OVD_HOME": str(Path.home()),
        # These two are read before a worker has put its real home back.
        "PYTHONUSERBASE": site.getuserbase(),
        "FSSPEC_CONFIG_DIR": os.environ.get("FSSPEC_CONFIG_DIR", str(Path.home() / ".config" / "fsspec")),
    }


def _start_local(stack: ExitStack) -> Any:
    # Ray reads these once, on import. Despite its name, the first keeps every listener on loopback on Linux.
    local = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    stack.enter_context(_environment(_NODE_ENVIRONMENT | local))
    import ray

    if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise UserError(
            "Ray was imported before ovdkit could keep it on loopback: import it later, or give an address"
        )
    home = _private_home(stack)
    try:
        with _environment(home):
            ray.init(
                address="local",
                num_cpus=cpu_count(only_physical_cores=True),
                num_gpus=None if sys.platform == "linux" else 0,
                include_dashboard=False,
                object_store_memory=256 << 20,  # workers pass paths and ids, not pixels
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=home["HOME"],
            )
    except Exception as error:  # Ray raises a plain one after 30 s, which a busy machine can take
        raise UserError(f"Ray did not start on this machine; if that is busy, rerun: {error}") from None
    return ray


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(1)
    return is_met


def _answers(address: str) -> bool:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _connect(address: str, wait: bool) -> Any:
    if address != "auto" and not (_wait_until(lambda: _answers(address)) if wait else _answers(address)):
        raise UserError(f"no Ray cluster answers at '{address}' (expected HOST:PORT, or auto)")
    if _has_token():
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, ignore_reinit_error=True)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {error}") from None
    return ray


def _has_token() -> bool:
    return bool(os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"))


def run_node(arguments: Sequence[str]) -> int:
    """`ray start --block` with these arguments, token authentication on and no metadata probes."""
    if not _has_token():
        raise UserError(
            "set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the same secret on every node and client"
        )
    with ExitStack() as stack:
        head = ["--include-dashboard=false", "--disable-usage-stats"] if "--head" in arguments else []
        cpus = f"--num-cpus={cpu_count(only_physical_cores=True)}"
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", cpus, *head, *arguments]
        node = stack.enter_context(
            subprocess.Popen(command, env=os.environ | _NODE_ENVIRONMENT | _private_home(stack))
        )
        signal.signal(signal.SIGTERM, lambda *_: node.terminate())
        return node.wait()
