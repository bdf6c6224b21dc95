"""Evaluating during a run: choosing its thresholds, showing its predictions, keeping its best checkpoint."""

from PIL import Image
from tqdm import tqdm

from ovd_manifests.ownership.layout import refuse_foreign_files
from ovd_manifests.store import Store
from ovd_trainer.calibration import Calibration
from ovd_trainer.checkpoint import BEST, Checkpoint, DamagedCheckpoint, Validation, looks_like_checkpoint
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.views import decode
from ovd_trainer.evaluation.evaluator import Evaluator, Scan
from ovd_trainer.evaluation.files import validation_files
from ovd_trainer.evaluation.scores import score_scan
from ovd_trainer.evaluation.thresholds import calibrate
from ovd_trainer.inference.result import as_detections, draw_detections
from ovd_trainer.inference.rule import Rule, build_rule
from ovd_trainer.training.curves import Curves
from ovd_trainer.training.folder import RunFolder
from ovd_trainer.training.state import State

PICTURES = 8  # in TensorBoard: the first images of the validation shards
PICTURE_SIDE = 640


class Validator:
    def __init__(self, state: State, folder: RunFolder, shards: ShardSet) -> None:
        self.state = state
        self.folder = folder
        self.shards = shards
        self.names = [each.name for each in shards.classes]
        self.files = validation_files(folder.out)
        self.evaluator = Evaluator(shards, state.model.text, state.recipe, folder.ranks)

    def run(self, curves: Curves | None) -> None:
        """The step's checkpoint has been saved already. It is saved again if its thresholds change."""
        state = self.state
        ranks = self.folder.ranks
        scan = self.evaluator.scan(state.model, state.history)
        calibration = ranks.on_first(lambda: self._calibrate(scan))
        if calibration != state.calibration:
            state.calibration = calibration
            self.folder.save(state)
        figures = ranks.on_first(lambda: self._report(scan, curves))
        if state.recipe.keep_best:
            current = Validation(self.shards.fingerprint, state.step, figures.get("bbox/AP", 0.0))
            best = ranks.on_first(self._stored_best)
            if best is None or current.precision >= best.precision:
                self.folder.save(state, current)
            elif state.step == state.recipe.steps:
                ranks.say(f"Keeping step {best.step:,}, whose AP was {best.precision:.4f}.")

    def _rule(self) -> Rule:
        return build_rule(self.state.model, self.names, self.state.calibration)

    def _calibrate(self, scan: Scan) -> Calibration:
        benchmark = self.shards.manifest.benchmark
        if benchmark == "fg_ovd":  # its protocol asks each image for only a few of the texts
            return self.state.calibration
        return calibrate(self.state.calibration, self._rule(), scan.outcomes, benchmark)

    def _report(self, scan: Scan, curves: Curves | None) -> dict[str, float]:
        state = self.state
        scores = score_scan(scan, self.shards, state.model, state.calibration, self.files)
        tqdm.write(scores.summary())
        if curves:
            curves.plot(state.step, scores.figures())
            curves.show(state.step, self._pictures(scan))
        return scores.figures()

    def _pictures(self, scan: Scan) -> list[Image.Image]:
        """What `detect` would draw."""
        rule = self._rule()
        found = {outcome.record.id: outcome.found for outcome in scan.outcomes}
        pictures = []
        for sample in self.shards.read(0, min(PICTURES, self.shards.images)):
            detections = as_detections(rule.apply(found[sample.record.id]), self.names)
            pictures.append(draw_detections(decode(sample.image, sample.record), detections, self.names))
            pictures[-1].thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        return pictures

    def _stored_best(self) -> Validation | None:
        """Only one that was scored on these same shards can be compared."""
        out = self.folder.out
        if _is_users_best(out):
            refuse_foreign_files(out, [BEST])
        try:
            stored = Checkpoint(out.address(BEST)).header.validation if out.is_file(BEST) else None
        except DamagedCheckpoint:
            return None
        return stored if stored and stored.shards == self.shards.fingerprint else None


def forget_best(folder: RunFolder) -> None:
    """For a run that goes on without validation, whose best is then no longer known."""
    if folder.ranks.is_first and not _is_users_best(folder.out):
        folder.out.remove(BEST)


def _is_users_best(out: Store) -> bool:
    """People copy a checkpoint to this name too. Only one that validation wrote records a score."""
    if not looks_like_checkpoint(out, BEST):
        return out.exists(BEST)
    try:
        return Checkpoint(out.address(BEST)).header.validation is None
    except DamagedCheckpoint:
        return False
