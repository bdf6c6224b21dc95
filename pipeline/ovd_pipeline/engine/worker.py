"""What happens inside a worker's process: it builds a task's stage, and does units with it."""

import gc
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ovd_manifests.errors import GpuError
from ovd_manifests.forecast import peak_memory
from ovd_pipeline.engine.ledger import Receipt
from ovd_pipeline.engine.task import Hardware, Stage, Task

_GPU_ERROR = re.compile(r"AcceleratorError|OutOfMemoryError|CUDA|CUBLAS|CUDNN", re.IGNORECASE)


class Worker:
    """One process, kept from stage to stage. Its calls return what the user should be told."""

    stage: Stage | None = None

    def load(self, task: Task, hardware: Hardware) -> list[str]:
        if self.stage is not None:
            self.stage = None
            gc.collect()  # so that the last stage's model is gone before the next one's comes
        self.task = task
        self.hardware = hardware
        with self._naming_gpu_errors():
            self.stage = task.build(hardware)
        return self._notices()

    def work(self, unit: int, is_retry: bool = False) -> list[str]:
        assert self.stage is not None
        if is_retry and self.task.before_retry:
            self.task.before_retry(unit)
        start = time.monotonic()
        with self._naming_gpu_errors():
            receipt = self.stage(unit)
        receipt.seconds = time.monotonic() - start
        self._measure(receipt)
        self.task.ledger.commit(self.task.name, unit, receipt)
        return self._notices()

    def _notices(self) -> list[str]:
        fast_paths = getattr(self.stage, "fast_paths", None)
        return fast_paths.notices() if fast_paths else []

    def _measure(self, receipt: Receipt) -> None:
        if fast_paths := getattr(self.stage, "fast_paths", None):
            receipt.ran = fast_paths.ran()
        receipt.memory = peak_memory()
        if self.hardware.gpus and (torch := sys.modules.get("torch")):
            receipt.gpu_memory = torch.cuda.max_memory_reserved()

    @contextmanager
    def _naming_gpu_errors(self) -> Iterator[None]:
        """torch's are all RuntimeErrors, which the driver could not unpickle without importing it."""
        try:
            yield
        except RuntimeError as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0][:300]
            if self.hardware.gpus and _GPU_ERROR.search(summary):
                raise GpuError(summary) from None
            raise
