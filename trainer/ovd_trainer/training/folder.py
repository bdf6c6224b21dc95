"""A run's folder, which the first rank has to itself for as long as the run lasts."""

import re
from contextlib import ExitStack
from dataclasses import dataclass

from ovd_manifests.errors import UserError
from ovd_manifests.forecast import check_writable
from ovd_manifests.ownership.exclusive import Owner, check_names_free, exclusive_use
from ovd_manifests.ownership.layout import Layout
from ovd_manifests.store import Store
from ovd_trainer import checkpoint
from ovd_trainer.distributed import Ranks
from ovd_trainer.training import curves
from ovd_trainer.training.state import State

LAYOUT = Layout(f"{checkpoint.NAMES}|{re.escape(checkpoint.BEST)}", (checkpoint.FOLDER, curves.FOLDER))


def check_local(out: Store) -> None:
    if not out.is_local:
        raise UserError(
            f"--out {out.show()} is not a local or mounted folder, which TensorBoard needs to append its "
            "curves: train into one, and copy it afterwards"
        )


def check_usable(out: Store) -> None:
    """Refuse a folder that a run could not use, without taking it."""
    check_local(out)
    check_writable(out)
    check_names_free(out, LAYOUT, checkpoint.looks_like_checkpoint)


@dataclass
class RunFolder:
    out: Store
    ranks: Ranks
    held: ExitStack  # the folder is given up when this closes
    owner: Owner | None = None  # on the first rank

    def take(self, must_be_new: bool = False) -> None:
        def lock() -> None:
            use = exclusive_use(self.out, LAYOUT, checkpoint.looks_like_checkpoint)
            self.owner = self.held.enter_context(use)
            if must_be_new and checkpoint.saved_names(self.out):
                raise UserError(f"another run has just written to {self.out.show()}: use another --out")

        self.ranks.on_first(lock)

    def save(self, state: State, best: checkpoint.Validation | None = None) -> None:
        def write() -> None:
            assert self.owner
            self.owner.check()
            state.save(self.out, best)

        self.ranks.on_first(write)
