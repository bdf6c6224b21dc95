"""ovd-trainer fetch."""

import typer

from ovd_corpus.owl_files import owl_folder
from ovd_manifests.cli import Overrides
from ovd_trainer.cli.options import RecipeName
from ovd_trainer.recipe import OwlSettings, load_recipe

DEFAULT_ENCODER = "RN50"  # the pipeline's, fetched for recipes that take any


def fetch(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Cache a recipe's backbone and text encoder, for nodes with no internet."""
    settings = load_recipe(recipe, overrides)
    if isinstance(settings.model, OwlSettings):
        typer.echo(f"{settings.model.pretrained}: {owl_folder(settings.model.pretrained)}")
        return
    from ovd_corpus.clip_files import clip_folder
    from ovd_trainer.models.parts.backbones import build_backbone

    if settings.model.backbone.pretrained and not settings.backbone_weights:
        typer.echo(f"{settings.model.backbone.name}: {build_backbone(settings.model.backbone).fetch()}")
    encoder = settings.text_encoder or DEFAULT_ENCODER
    typer.echo(f"{encoder}: {clip_folder(encoder)}")
