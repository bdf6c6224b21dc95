"""The progress bar and the TensorBoard curves."""

import sys
import time
from collections import Counter

from tqdm import tqdm

from ovd_manifests.store import Store
from ovd_trainer.recipe import Recipe
from ovd_trainer.training.curves import Curves

LOG_FILE_SECONDS = 30  # between redrawings of the bar, when nobody is watching


class Progress:
    """Only the first rank's is enabled."""

    def __init__(self, out: Store, recipe: Recipe, step: int, enabled: bool) -> None:
        self.recipe = recipe
        self.curves = Curves(out, step + 1) if enabled else None
        interval = 0.5 if sys.stderr.isatty() else LOG_FILE_SECONDS
        self.bar = tqdm(
            desc="train",
            total=recipe.steps,
            initial=step,
            unit="step",
            mininterval=interval,
            disable=not enabled,
        )
        self._start_interval()

    def step(self, step: int, values: dict[str, float], waited: float) -> None:
        """Each point of a curve is the mean since the one before."""
        self.sums.update(values)
        self.counts.update(values.keys())
        self.waited += waited
        if step % self.recipe.run.log_every == 0 or step == self.recipe.steps:
            seconds = time.perf_counter() - self.start
            means = {name: total / self.counts[name] for name, total in self.sums.items()}
            speed = self.counts["loss/total"] * self.recipe.batch / seconds
            waiting = self.waited / seconds
            self.plot(step, means | {"speed/images_per_second": speed, "speed/data_wait_share": waiting})
            summary = f"loss {means['loss/total']:.3f}, {speed:.1f} images/s, data wait {waiting:.0%}"
            self.bar.set_postfix_str(summary, refresh=False)
            self._start_interval()
        self.bar.update()

    def plot(self, step: int, values: dict[str, float]) -> None:
        if self.curves:
            self.curves.plot(step, values)

    def close(self) -> None:
        self.bar.close()

    def _start_interval(self) -> None:
        self.sums: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.waited = 0.0
        self.start = time.perf_counter()
