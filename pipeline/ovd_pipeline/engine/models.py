"""Fetching the models of a run before its workers start."""

from ovd_corpus.clip_files import clip_reference, encoder_folder
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_manifests.privacy import is_local_path
from ovd_pipeline.captioning.files import captioner_folder, captioner_reference, is_served


def fetch_model(role: str, name: str, pinned: ModelRef | None = None) -> ModelRef:
    """Have a model's files here before any worker starts, at the revision that earlier work used."""
    reference = captioner_reference if role == "captioner" else clip_reference
    if pinned and not is_local_path(pinned.name) and not is_served(name):
        (captioner_folder if role == "captioner" else encoder_folder)(pinned.name, pinned.revision)
        return pinned
    current = reference(name)
    if pinned and current.revision != pinned.revision:
        raise UserError(f"the {role} in {name} has changed since this run began: use another --out")
    return current
