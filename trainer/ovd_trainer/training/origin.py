"""What a new run starts from: published weights or an earlier run, and the text side that goes with them."""

from ovd_corpus.clip_files import REPOSITORIES, clip_reference, same_encoder
from ovd_manifests.errors import UserError
from ovd_manifests.settings import Settings, as_plain, differences
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.distributed import Ranks
from ovd_trainer.models import build_model, text_side
from ovd_trainer.models.base import DetectionModel
from ovd_trainer.models.owl.text import plan_lesson
from ovd_trainer.models.text import TextSide
from ovd_trainer.pretrained import owl_reference
from ovd_trainer.recipe import OwlSettings, Recipe


def check_start(recipe: Recipe, shards: ShardSet, init: str | None, resuming: bool) -> None:
    _check_encoder(recipe, shards)
    if not (shards.manifest.counts.get("objects") and any(each.object_count for each in shards.classes)):
        raise UserError(f"{shards.url} has no boxes to train on. Image-caption shards go to --caption-shards")
    if recipe.require_init and not (resuming or init):
        raise UserError("the recipe goes on from a trained detector: give its run with --init")
    if init and recipe.backbone_weights:
        raise UserError("--init brings its own backbone: leave out backbone_weights")


def first_text(recipe: Recipe, shards: ShardSet, source: Checkpoint | None, ranks: Ranks) -> TextSide:
    settings = recipe.model
    if source and type(its := source.recipe().model) is not type(settings):
        raise UserError(
            f"--init {source.url} is a {_kind(its)} detector, but the recipe's is {_kind(settings)}"
        )
    if not isinstance(settings, OwlSettings):
        if source:
            source.check_encoder(shards.text_encoder, shards.url)
        return text_side(recipe, shards.text_encoder)
    if source:
        _check_same_owl(settings, source)
    lesson = ranks.on_first(lambda: plan_lesson(shards, settings))
    if words := [word.text for word in lesson.words]:
        ranks.say(f"Learning {len(words)} describing words: {', '.join(words)}")
    if source:
        return text_side(recipe, source.header.text_encoder, [*source.header.lessons, lesson])
    return text_side(recipe, ranks.on_first(lambda: owl_reference(settings.pretrained)), [lesson])


def first_model(
    recipe: Recipe, text: TextSide, text_width: int, source: Checkpoint | None, ranks: Ranks
) -> DetectionModel:
    model = build_model(recipe, text_width, text)
    if source:
        source.load_into(model, model.continue_from(source.tensors("model")))
    elif not isinstance(recipe.model, OwlSettings) and (
        recipe.model.backbone.pretrained or recipe.backbone_weights
    ):
        # DistributedDataParallel passes the first rank's weights on to the others.
        ranks.on_first(lambda: model.load_pretrained(recipe.backbone_weights, text.reference))
    return model


def _kind(settings: Settings) -> str:
    return str(settings.__struct_config__.tag)


def _check_same_owl(settings: OwlSettings, source: Checkpoint) -> None:
    """A run takes its pretrained weights from the source, and the earlier heads were fitted to those."""
    kept = ("pretrained", "fit", "width") if source.header.lessons else ("pretrained",)
    before = source.header.recipe["model"]
    now = as_plain(settings)
    if changes := differences({key: before[key] for key in kept}, {key: now[key] for key in kept}, "model."):
        advice = f"--init {source.url} has other settings; use its recipe, or give its values with --set:"
        raise UserError("\n  ".join([advice, *changes]))


def _check_encoder(recipe: Recipe, shards: ShardSet) -> None:
    wanted = recipe.text_encoder
    found = shards.text_encoder
    if wanted is None or wanted == found.name:
        return
    if wanted in REPOSITORIES or not same_encoder(clip_reference(wanted), found):
        raise UserError(
            f"the recipe needs text_encoder {wanted}, but {shards.url} was embedded with {found.name}: build "
            f"the shards with --set text_encoder={wanted}, or accept theirs with --set text_encoder=null"
        )
