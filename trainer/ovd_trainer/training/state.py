"""Everything that changes during a run: started afresh, saved, and resumed."""

from dataclasses import dataclass

import torch

from ovd_corpus.hardware import fastest_dtype
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import change_locations
from ovd_manifests.privacy import shareable
from ovd_manifests.settings import as_plain, differences
from ovd_manifests.store import Store
from ovd_trainer.calibration import Calibration
from ovd_trainer.checkpoint import Checkpoint, Header, Validation, saved_names, write_checkpoint
from ovd_trainer.data.class_sets import read_class_set
from ovd_trainer.data.labels import Labeller, Labels
from ovd_trainer.data.loader import Position, plan_position
from ovd_trainer.data.negatives import Negatives
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.distributed import Ranks
from ovd_trainer.history import History
from ovd_trainer.models import text_side
from ovd_trainer.models.base import DetectionModel
from ovd_trainer.models.text import TextSide
from ovd_trainer.pretrained import open_model
from ovd_trainer.recipe import OwlSettings, Recipe
from ovd_trainer.training.additions import Additions, OtherInputs
from ovd_trainer.training.optimizer import Optimizer
from ovd_trainer.training.origin import check_start, first_model, first_text

CHANGEABLE = ("run", "test", "steps")  # the settings that may differ when a run resumes


@dataclass
class State:
    recipe: Recipe
    shards: ShardSet
    labeller: Labeller
    init: str | None
    model: DetectionModel
    optimizer: Optimizer
    negatives: Negatives
    position: Position
    history: History
    additions: Additions
    caption_position: Position | None
    calibration: Calibration
    step: int = 0  # optimiser steps taken

    def save(self, out: Store, best: Validation | None = None) -> None:
        """With `best`, as the run's best checkpoint, which is not for resuming and has no optimiser."""
        header = Header(
            recipe=as_plain(self.recipe),
            text_encoder=self.model.text.reference,
            text_width=self.labeller.width,
            step=self.step,
            shards=self.shards.url,
            shards_fingerprint=self.shards.fingerprint,
            init=self.init,
            position=self.position,
            class_names=sorted(self.history.class_names),
            caption_position=self.caption_position,
            other_inputs=self.additions.fingerprints,
            lessons=list(self.model.text.lessons),
            validation=best,
            ran=self.model.how_it_ran(),
            calibration=self.calibration,
        )
        bank = self.negatives.bank
        groups = {
            "model": self.model.stored_weights(),
            "optimizer": {} if best else self.optimizer.tensors(),
            "bank": {
                name: torch.from_numpy(getattr(bank, name)) for name in ("keys", "classes", "embeddings")
            },
            "history": {"images": torch.tensor(sorted(self.history.images), dtype=torch.int64)},
        }
        write_checkpoint(out, header, groups, self.recipe.run.keep_checkpoints)


def open_state(
    recipe: Recipe,
    shards: ShardSet,
    out: Store,
    init: str | None,
    ranks: Ranks,
    others: OtherInputs | None = None,
) -> State:
    """The state in `out` if there is one; otherwise a new one, from `init` or a pretrained backbone."""
    saved = _saved_checkpoint(out, ranks)
    check_start(recipe, shards, init, resuming=saved is not None)
    source = saved or (open_model(init) if init else None)
    text = _saved_text(saved, recipe, shards) if saved else first_text(recipe, shards, source, ranks)
    labeller = Labeller(shards, recipe.labels, recipe.seed, text.own_prompts(shards))
    additions = Additions(recipe, shards, labeller, text, others or OtherInputs(), ranks)
    origin = Store(init).location if init else None
    if saved:
        _check_resumable(saved, recipe, shards, origin, additions.fingerprints)
    position, caption_position = _plan_positions(recipe, shards, additions, saved, ranks)

    torch.manual_seed(recipe.seed)
    if saved:
        model = saved.model(recipe, text)
    else:
        model = first_model(recipe, text, labeller.width, source, ranks)
        additions.install(model)
    history = source.history() if source else History()
    history.class_names |= {each.name for each in shards.classes if each.object_count}
    in_float16 = fastest_dtype(ranks.device, recipe.run.precision) == torch.float16
    state = State(
        recipe=recipe,
        shards=shards,
        labeller=labeller,
        init=saved.header.init if saved else origin,
        model=model,
        optimizer=Optimizer(model.to(ranks.device), recipe.optimizer, in_float16),
        negatives=Negatives(recipe.negatives, labeller, shards.classes, recipe.seed),
        position=position,
        history=history,
        additions=additions,
        caption_position=caption_position,
        calibration=_calibration(shards, saved, source, ranks),
    )
    if saved:
        _resume(state, saved, ranks)
    return state


def _saved_checkpoint(out: Store, ranks: Ranks) -> Checkpoint | None:
    names, *elsewhere = ranks.gather(lambda: saved_names(out))
    if any(each != names for each in elsewhere):
        raise UserError(
            f"the nodes see different checkpoints in {out.url}: --out must be a folder that all share"
        )
    return Checkpoint(out.url, latest=True) if names else None


def _saved_text(saved: Checkpoint, recipe: Recipe, shards: ShardSet) -> TextSide:
    its_recipe = saved.recipe()
    if type(its_recipe.model) is not type(recipe.model):
        raise UserError(
            f"{saved.url} belongs to a different run, with another model.kind: choose another --out. "
            "A run that ovdkit 0.2 began as `finetune` goes on as `frozen_clip`"
        )
    if isinstance(recipe.model, OwlSettings):
        return text_side(recipe, saved.header.text_encoder, saved.header.lessons)
    saved.check_encoder(shards.text_encoder, shards.url)
    return text_side(recipe, shards.text_encoder)


def _calibration(
    shards: ShardSet, saved: Checkpoint | None, source: Checkpoint | None, ranks: Ranks
) -> Calibration:
    """Of the detectors that `--init` takes, only a pretrained one keeps its earlier classes."""
    if saved and saved.header.calibration.class_sets:
        return saved.header.calibration
    earlier = source.header.calibration if source and source.header.lessons else Calibration()
    return earlier.with_classes(ranks.on_first(lambda: read_class_set(shards)))


def _plan_positions(
    recipe: Recipe, shards: ShardSet, additions: Additions, saved: Checkpoint | None, ranks: Ranks
) -> tuple[Position, Position | None]:
    """Where reading starts in the shards, and in the caption shards if there are any."""
    position = plan_position(recipe, ranks, shards.images, saved.header.position if saved else None)
    if not (captions := additions.captions):
        return position, None
    earlier = saved.header.caption_position if saved else None
    return position, plan_position(captions.recipe, ranks, captions.shards.images, earlier)


def _resume(state: State, saved: Checkpoint, ranks: Ranks) -> None:
    state.step = saved.header.step
    state.optimizer.load(saved.tensors("optimizer"))
    bank = {name: tensor.numpy().copy() for name, tensor in saved.tensors("bank").items()}
    state.negatives.bank = Labels.unspelt(**bank)
    ranks.say(f"Resuming from {saved.url}")
    if state.position is not saved.header.position:
        ranks.say("The micro-batch or the number of readers has changed, so the data starts a new epoch.")


def _check_resumable(
    saved: Checkpoint, recipe: Recipe, shards: ShardSet, init: str | None, others: dict[str, int]
) -> None:
    header = saved.header
    free = dict.fromkeys(CHANGEABLE)
    before, now = (change_locations(as_plain(each), shareable) | free for each in (saved.recipe(), recipe))
    changes = differences(before, now)
    if header.shards_fingerprint != shards.fingerprint:
        changes.append(f"--shards: {shards.url} does not hold what {header.shards} did")
    for option in sorted(others.keys() & header.other_inputs.keys()):
        if others[option] != header.other_inputs[option]:
            changes.append(f"{option}: it does not hold what the run began with")
    if init and shareable(init) != shareable(header.init or ""):
        changes.append(f"--init: was {header.init}, now {init}")
    if header.step > recipe.steps:
        changes.append(f"steps: {header.step} are already done, more than {recipe.steps}")
    if changes:
        raise UserError(
            "\n  ".join([f"{saved.url} belongs to a different run; choose another --out, or undo:", *changes])
        )
