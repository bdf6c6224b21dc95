"""Who is to blame when a worker is lost: its unit, its GPU, or nobody yet."""

from collections import Counter, defaultdict

from ovd_manifests.errors import UserError

MAX_CRASHES = 6  # for one unit, in a row for the last GPU, or for each worker while starting
GPU_STRIKES = 3  # failures in a row, each in a new process, after which a GPU is left out


class Failures:
    """Of one task. A unit of None stands for starting up, and a GPU of None for a worker without one."""

    def __init__(self, task_name: str, workers: int) -> None:
        self.task_name = task_name
        self.workers = workers
        self.crashes = Counter[int | None]()
        self.strikes: dict[str | None, list[int | None]] = defaultdict(list)  # since each GPU's last success
        self.reasons: dict[str | None, str] = {}

    def record(self, gpu: str | None, unit: int | None, gpu_error: str | None = None) -> None:
        """Without a `gpu_error`, the process died. Raises once more tries would be of no use."""
        self.crashes[unit] += 1
        self.reasons[gpu] = gpu_error or "its workers keep dying"
        if gpu:
            self.strikes[gpu].append(unit)
        cannot_start = [failed for failed in self.strikes.values() if None in failed]
        if gpu_error and len(cannot_start) >= self.workers:
            raise UserError(f"{self.task_name}: {gpu_error}")
        if len(self.strikes[gpu]) >= MAX_CRASHES:  # any but the last would have been left out by now
            raise UserError(
                f"{self.task_name}: no GPU is left that works. {gpu} failed {MAX_CRASHES} times in a row: "
                f"{self.reasons[gpu]}. Finished units are kept: rerun to continue"
            )
        if self.crashes[unit] >= MAX_CRASHES * (self.workers if unit is None else 1):
            doing = "while starting" if unit is None else f"on unit {unit}"
            cause = gpu_error or "If memory is short, lower --workers or --set batch_objects"
            raise UserError(
                f"{self.task_name}: workers keep dying {doing}. {cause}. "
                "Finished units are kept: rerun to continue"
            )

    def record_success(self, gpu: str | None, unit: int | None) -> None:
        """Starting up clears only the failures to start."""
        self.strikes[gpu] = [] if unit is not None else [u for u in self.strikes[gpu] if u is not None]

    def is_faulty(self, gpu: str | None) -> bool:
        return len(self.strikes[gpu]) >= GPU_STRIKES

    def choose_unit(self, gpu: str | None, waiting: list[int]) -> int:
        """If possible one that has not failed on this GPU, to tell a bad unit from a bad GPU."""
        return next((unit for unit in waiting if unit not in self.strikes[gpu]), waiting[0])
