"""The set loss, matched anew for each decoder layer and for the encoder's proposals."""

from torch import Tensor

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.parts.matching import match
from ovd_trainer.models.parts.set_loss import Scored, SetLoss, true_boxes
from ovd_trainer.recipe import DetrSettings


class Criterion(SetLoss):
    def __init__(self, settings: DetrSettings) -> None:
        super().__init__(settings.class_weight, settings.l1_weight, settings.giou_weight)
        self.focal = settings.class_loss == "focal"

    def __call__(
        self,
        decoded: Scored,
        proposals: Scored,
        batch: Batch,
        vocabulary: Vocabulary,
        open_logits: Tensor | None = None,
    ) -> dict[str, Tensor]:
        true = true_boxes(batch)
        objects = max(vocabulary.step_objects, 1)
        costs = [self.costs(decoded, true, vocabulary), self.costs(proposals, true)]
        decoded_pairs, proposal_pairs = match(costs, batch.counts)
        sums = self.text_losses(decoded, decoded_pairs, true, vocabulary, open_logits, self.focal)
        if not self.focal:  # as the paper prints it: a mean over queries, not over objects
            sums["class"] = sums["class"] * objects / (vocabulary.step_images * decoded.logits.shape[2])
        for name, value in self.objectness_losses(proposals, proposal_pairs, true).items():
            sums[f"proposal_{name}"] = value
        return {name: value / objects for name, value in sums.items()}
