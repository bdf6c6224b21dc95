"""Evaluating during a run, and keeping its best checkpoint."""

from ovd_trainer.checkpoint import BEST, Checkpoint, DamagedCheckpoint, Validation
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.evaluation.evaluator import Evaluator
from ovd_trainer.evaluation.files import evaluation_files
from ovd_trainer.training.folder import RunFolder
from ovd_trainer.training.state import State


class Validator:
    def __init__(self, state: State, folder: RunFolder, shards: ShardSet) -> None:
        self.state = state
        self.folder = folder
        self.shards = shards
        self.files = evaluation_files(folder.out)
        self.evaluator = Evaluator(shards, state.model.text, state.recipe, folder.ranks)

    def run(self) -> dict[str, float]:
        state = self.state
        ranks = self.folder.ranks
        figures = self.evaluator.run(state.model, state.history, self.files)
        if state.recipe.keep_best:
            current = Validation(self.shards.fingerprint, state.step, figures.get("bbox/AP", 0.0))
            best = ranks.on_first(self._stored_best)
            if best is None or current.precision >= best.precision:
                self.folder.save(state, current)
            elif state.step == state.recipe.steps:
                ranks.say(f"Keeping step {best.step:,}, whose AP was {best.precision:.4f}.")
        return figures

    def _stored_best(self) -> Validation | None:
        """Only one that was scored on these same shards can be compared."""
        out = self.folder.out
        try:
            stored = Checkpoint(out.address(BEST)).header.validation if out.is_file(BEST) else None
        except DamagedCheckpoint:
            return None
        return stored if stored and stored.shards == self.shards.fingerprint else None


def forget_best(folder: RunFolder) -> None:
    """For a run that goes on without validation, whose best is then no longer known."""
    if folder.ranks.is_first and folder.out.is_file(BEST):
        folder.out.remove(BEST)
