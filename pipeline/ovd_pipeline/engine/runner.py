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
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from joblib import cpu_count
from tqdm import tqdm

from ovd_manifests.cli import GC_THRESHOLD
from ovd_manifests.errors import UserError
from ovd_pipeline.engine.task import Hardware, Stage, Task

MAX_CRASHES = 6  # in a row, for one unit or while loading
PATIENCE = 180  # seconds, for a cluster to start or to find room
CPU_WORKER_MEMORY = 3 << 30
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


class _Worker:
    """One process, kept from stage to stage."""

    def __init__(self) -> None:
        os.environ["HOME"] = os.environ.get("OVD_HOME", str(Path.home()))  # for model caches and credentials
        gc.set_threshold(GC_THRESHOLD)
        self.stage: Stage | None = None

    def ping(self) -> None:
        """Returns once the cluster has found room for this worker."""

    def load(self, task: Task, hardware: Hardware) -> None:
        self.stage = None
        gc.collect()
        self.task, self.stage = task, task.build(hardware)

    def work(self, unit: int, is_retry: bool) -> None:
        assert self.stage is not None
        if is_retry and self.task.before_retry:
            self.task.before_retry(unit)
        start = time.monotonic()
        receipt = self.stage(unit)
        receipt.seconds = time.monotonic() - start
        self.task.ledger.commit(self.task.name, unit, receipt)


class Runner(ExitStack):
    """A context that starts a private Ray, or joins the cluster at `address`, when first needed."""

    def __init__(
        self,
        address: str | None = None,
        workers: int | None = None,
        threads: int | None = None,
        nodes: int = 0,
    ) -> None:
        """With `nodes`, a cluster that is still starting is waited for, until it has that many."""
        super().__init__()
        self.address, self.workers, self.threads = None if address == "local" else address, workers, threads
        self.nodes = nodes if self.address else 0
        self._idle: list[Any] = []

    @cached_property
    def _ray(self) -> Any:
        ray = _connect(self.address, wait=bool(self.nodes)) if self.address else _start_local(self)
        self.callback(self._dismiss if self.address else ray.shutdown)  # see `cli.main`
        if not _wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) >= self.nodes):
            raise UserError(f"the cluster at {self.address} did not reach {self.nodes} nodes in {PATIENCE} s")
        return ray

    @cached_property
    def hardware(self) -> Hardware:
        nodes = [
            node["Resources"] for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
        ]
        if not nodes:
            raise UserError(f"the cluster at {self.address} has no node with a processor to work on")
        if gpu_nodes := [node for node in nodes if node.get("GPU")]:
            share = min(node["CPU"] // node["GPU"] for node in gpu_nodes)
            gpus = int(sum(node["GPU"] for node in gpu_nodes))
            return Hardware(gpus, int(max(1, min(share, self.threads or 16))), gpus)
        cores = [int(node["CPU"]) for node in nodes]
        threads = min(self.threads or (1 if max(cores) <= 4 else 4), max(cores))
        room = (min(node["CPU"] // threads, max(1, node["memory"] // CPU_WORKER_MEMORY)) for node in nodes)
        return Hardware(0, threads, int(sum(room)))

    def _dismiss(self) -> None:
        while self._idle:
            self._ray.kill(self._idle.pop())

    def run(self, task: Task, units: Sequence[int]) -> None:
        """Finish these units, replacing workers that die, or raise."""
        if not units:
            return
        done = sum(task.sizes) - sum(task.sizes[unit] for unit in units)
        bar = tqdm(desc=task.name, total=sum(task.sizes), initial=done, unit=f" {task.noun}", smoothing=0)
        with bar, ExitStack() as on_error:
            for unit in self._finish(task, units, on_error):
                bar.update(task.sizes[unit])
            on_error.pop_all()

    def _finish(self, task: Task, units: Sequence[int], on_error: ExitStack) -> Iterator[int]:
        ray, hardware = self._ray, self.hardware
        shared_task, queue, left = ray.put(task), deque(units), len(units)
        crashes = Counter[int | str]()
        busy: dict[Any, tuple[Any, int | str]] = {}  # each call's worker, and its unit, "ping" or "load"
        ready: list[Any] = []

        def hire() -> None:
            options = {"num_cpus": hardware.threads, "num_gpus": min(1, hardware.gpus)}
            worker = self._idle.pop() if self._idle else ray.remote(**options)(_Worker).remote()
            busy[worker.ping.remote()] = worker, "ping"
            on_error.callback(ray.kill, worker)

        for _ in range(min(self.workers or hardware.workers, hardware.workers, len(units))):
            hire()
        last_event = time.monotonic()
        while left:
            while ready and queue:
                worker, unit = ready.pop(), queue.popleft()
                busy[worker.work.remote(unit, crashes[unit] > 0)] = worker, unit
            finished, _ = ray.wait(list(busy), timeout=1)
            if not finished:
                if (
                    all(job == "ping" for _, job in busy.values())
                    and time.monotonic() > last_event + PATIENCE
                ):
                    raise UserError(
                        f"the cluster had no room for a worker in {PATIENCE} s; rerun to continue"
                    )
                continue
            (worker, job), last_event = busy.pop(finished[0]), time.monotonic()
            if not _succeeded(ray, finished[0]):
                crashes[job] += 1
                if crashes[job] >= MAX_CRASHES * (1 if isinstance(job, int) else hardware.workers):
                    doing = f"on unit {job}" if isinstance(job, int) else "while starting"
                    raise UserError(
                        f"{task.name}: workers keep dying {doing}. If memory is short, lower --workers or "
                        "--set batch_objects. Finished units are kept: rerun to continue"
                    )
                queue.extendleft([job] if isinstance(job, int) else [])
                ray.kill(worker)
                hire()
            elif job == "ping":
                busy[worker.load.remote(shared_task, hardware)] = worker, "load"
            else:
                ready.append(worker)
                if isinstance(job, int):
                    left -= 1
                    yield job
        self._idle = [*self._idle, *ready]
        for worker, _ in busy.values():  # still waiting for room, or loading: no use to the next task
            ray.kill(worker)


def _succeeded(ray: Any, call: Any) -> bool:
    """False if the worker was lost. An error in the stage itself is raised here."""
    try:
        ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError | OSError):
            raise UserError(str(error.cause)) from None
        if type(error.cause).__name__ == "OutOfMemoryError":  # torch's, which the driver does not import
            raise UserError("a GPU ran out of memory: stop whatever else is using it, and rerun") from None
        raise
    except ray.exceptions.RayError:
        return False
    return True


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
    return {"HOME": home, "OVD_HOME": str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}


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
