"""Deciding what a run's output depends on, and refusing to mix it with work that depended on other things."""

from typing import Any

import msgspec

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import MANIFEST, Manifest, predates_descriptions, read_manifest
from ovd_manifests.ownership import claims
from ovd_manifests.ownership.claims import Claim
from ovd_manifests.settings import as_plain
from ovd_manifests.store import Store
from ovd_pipeline.captioning.files import is_served
from ovd_pipeline.captioning.settings import CAPTION_KEYS, CaptionSettings
from ovd_pipeline.datasets.plan import Plan
from ovd_pipeline.datasets.spec import Spec
from ovd_pipeline.engine.task import Hardware, even_unit_size

# Settings that shape the data are covered by the plan's fingerprints instead.
_SHARD_KEYS = ("command", "text_encoder", "mean_prompt", "shard_images", "exif", "benchmark")
# What runs from ovdkit 0.2 did, though their manifests and claims do not say so.
_UNRECORDED = {"subject": "", "questions": (), "merge_patches": False}


def run_settings(spec: Spec, with_captions: bool) -> dict[str, Any]:
    """As the manifest records them."""
    unused = {"downloads", *(() if with_captions else CAPTION_KEYS)}
    settings = {key: value for key, value in as_plain(spec).items() if key not in unused}
    return {"command": "captions" if with_captions else "shards", **settings}


def as_first_run(spec: Spec, out: Store) -> Spec:
    """ovdkit 0.2 had no `name_match` and matched heads. An output of its own is checked by that rule."""
    if spec.removes_names and out.exists(MANIFEST) and "name_match" not in read_manifest(out).settings:
        return msgspec.structs.replace(spec, name_match="head")
    return spec


def binding_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in (*_SHARD_KEYS, *CAPTION_KEYS) if key in settings}


def as_before_descriptions(spec: Spec) -> Spec:
    """The same command as it ran then: defaults that came later are undone."""
    defaults = CaptionSettings()
    undone = {key: then for key, then in _UNRECORDED.items() if getattr(spec, key) == getattr(defaults, key)}
    return msgspec.structs.replace(spec, **undone)


def without_later_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _UNRECORDED}


def check_same_run(out: Store, earlier: Claim, settings: dict[str, Any], inputs: dict[str, str]) -> None:
    advice = claims.START_AGAIN
    if out.exists(MANIFEST) and "captioner" in settings and not _caption_changes(earlier, settings, inputs):
        advice = f"To reuse its captions, add: --out NEW --captions-from {out.show()}"
    claims.check_same_run(out, _comparable(earlier, settings), binding_settings(settings), inputs, advice)


def check_same_captions(
    source: Manifest, settings: dict[str, Any], inputs: dict[str, str], where: Store
) -> None:
    if changes := _caption_changes(claims.claim_of(source), settings, inputs):
        raise UserError("\n  ".join([f"the captions in {where.show()} do not belong to this run:", *changes]))


def _caption_changes(earlier: Claim, settings: dict[str, Any], inputs: dict[str, str]) -> list[str]:
    """Other questions are no obstacle, since they can be asked without captioning again."""
    free = ("questions", "merge_patches") if predates_descriptions(earlier.settings) else ("questions",)
    keys = [key for key in ("command", "exif", *CAPTION_KEYS) if key not in free]
    return claims.changes_since(
        _comparable(earlier, settings), {key: settings.get(key) for key in keys}, inputs
    )


def _comparable(earlier: Claim, settings: dict[str, Any]) -> Claim:
    """A server may move between runs. `fetch_model` checks that its model is the same."""
    before = dict(earlier.settings)
    if predates_descriptions(before):
        before |= as_plain(_UNRECORDED)
    if is_served(before.get("captioner", "")) and is_served(settings.get("captioner", "")):
        before["captioner"] = settings["captioner"]
    return msgspec.structs.replace(earlier, settings=before)


def choose_units(spec: Spec, plan: Plan, with_captions: bool, hardware: Hardware) -> dict[str, int]:
    """Sizes that take about a minute at most. They depend on the hardware, but not on --workers."""
    scale = 512 if hardware.gpus else hardware.threads
    most = (16 if spec.select == "none" else 8) * scale
    if is_served(spec.captioner):
        most = max(16 * hardware.threads, 8 * spec.server_requests)
    objects = spec.unit_objects or even_unit_size(plan.objects, most, hardware.workers, least=4)
    shard_objects = min(8192, 128 * scale) if with_captions and not spec.shard_images else 0
    classes = min(8192, 512 * scale) // (8 if spec.mean_prompt else 1)
    return {
        "objects": objects,
        "shard_images": spec.shard_images
        or even_unit_size(len(plan.files), 1000, hardware.workers, least=100),
        "shard_objects": shard_objects,
        "classes": even_unit_size(len(plan.classes), classes, hardware.workers, least=32),
    }
