"""Resumable jobs. A claim in OUT/ovd-work says whose folder this is, until the manifest takes its place.

There are no locks, so this works on object storage too. A run claims the folder by leaving a file and then
looking for a rival's. Runs with the same claim are twins, and share the work.
"""

import hashlib
import posixpath
import re
import uuid
from typing import Any

import msgspec

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Kind,
    Manifest,
    ModelRef,
    change_locations,
    check_version,
    damaged_files,
    read_manifest,
    write_manifest,
)
from ovd_manifests.ownership.layout import Layout, refuse_foreign_files
from ovd_manifests.privacy import shareable
from ovd_manifests.settings import differences
from ovd_manifests.store import Store

WORK = "ovd-work"
START_AGAIN = "Use another --out, or delete that folder to start again."
_CLAIMS = f"{WORK}/claims"
_CLAIM_FILES = Layout(rf"{_CLAIMS}/[0-9a-f]{{16}}-[0-9a-f]{{32}}\.json", (_CLAIMS,))
_SCRATCH_FOLDER = re.compile(rf"{WORK}/[0-9a-f]{{16}}")


class Claim(msgspec.Struct):
    """What a run's files depend on. The fields are the manifest's."""

    settings: dict[str, Any]
    inputs: dict[str, str]
    models: dict[str, ModelRef]
    units: dict[str, int]
    format_version: int = FORMAT_VERSION

    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:16]


def claim_of(manifest: Manifest) -> Claim:
    return Claim(manifest.settings, manifest.inputs, manifest.models, manifest.units)


def earlier_claim(out: Store, kind: Kind, layout: Layout) -> Claim | None:
    """Of the finished or unfinished run in this folder. With none, the job's names must all be free."""
    if out.is_http:
        raise UserError(f"cannot write to {out.show()}: use a folder or object storage")
    out.exists(MANIFEST)  # refuses storage that cannot be reached
    present = layout.present(out)  # listed first, since a twin claims the folder before it writes
    claim = _read_claim(out)
    if out.exists(MANIFEST):
        return claim_of(read_manifest(out, kind))
    if claim is None:
        refuse_foreign_files(out, present)
    return claim


def changes_since(earlier: Claim, settings: dict[str, Any], inputs: dict[str, str]) -> list[str]:
    """A line for each of these settings, and each input, that the earlier run had otherwise."""
    is_same_command = earlier.settings.get("command") == settings.get("command")
    keys = list(settings) if is_same_command else ["command"]
    before, now = (
        change_locations({key: each.get(key) for key in keys}, shareable)
        for each in (earlier.settings, settings)
    )
    lines = differences(before, now)
    names = sorted({*inputs, *earlier.inputs}) if is_same_command else []
    return lines + [f"{name}: not the same" for name in names if earlier.inputs.get(name) != inputs.get(name)]


def check_same_run(
    out: Store, earlier: Claim, settings: dict[str, Any], inputs: dict[str, str], advice: str = START_AGAIN
) -> None:
    if changes := changes_since(earlier, settings, inputs):
        raise UserError("\n  ".join([f"{out.show()} holds a different run:", *changes]) + f"\n{advice}")


def stake(out: Store, claim: Claim) -> None:
    """Claim the folder, or confirm that it is still this run's."""
    if _read_claim(out) == claim:
        return
    name = f"{_CLAIMS}/{claim.digest()}-{uuid.uuid4().hex}.json"
    out.write(name, msgspec.json.encode(claim))
    if _claim_files(out).keys() - {claim.digest()}:
        out.remove(name)
        raise _rivals(out)


def finish(out: Store, layout: Layout, manifest: Manifest) -> None:
    write_manifest(out, manifest)
    abandon_work(out, layout)


def finished_manifest(out: Store, layout: Layout) -> Manifest | None:
    """The manifest, if there is one and every file that it lists is intact."""
    if not out.exists(MANIFEST):
        return None
    manifest = read_manifest(out)
    if damaged_files(out, manifest.files):
        return None
    if out.exists(WORK):
        abandon_work(out, layout)
    return manifest


def abandon_work(out: Store, layout: Layout) -> None:
    """Remove what only an unfinished run needs."""
    layout.remove_temporary_files(out)
    for name in filter(_SCRATCH_FOLDER.fullmatch, out.names(WORK)):
        out.remove_folder(name)
    _CLAIM_FILES.remove_temporary_files(out)
    for name in _CLAIM_FILES.present(out):
        out.remove(name)
    out.remove_if_empty(_CLAIMS)
    out.remove_if_empty(WORK)


def _claim_files(out: Store) -> dict[str, str]:
    """One for each different claim, by its digest."""
    return {posixpath.basename(name).partition("-")[0]: name for name in _CLAIM_FILES.present(out)}


def _read_claim(out: Store) -> Claim | None:
    names = list(_claim_files(out).values())
    if len(names) > 1:
        raise _rivals(out)
    if not names:
        return None
    try:
        claim = msgspec.json.decode(out.read(names[0]), type=Claim)
    except FileNotFoundError:  # a twin has just finished
        return None
    except msgspec.DecodeError as error:
        raise UserError(f"{out.show(names[0])} is damaged: {error}. {START_AGAIN}") from None
    check_version(claim.format_version, out.show(names[0]))
    return claim


def _rivals(out: Store) -> UserError:
    return UserError(
        f"two different runs were started on {out.show()}: stop one and rerun, or use another --out"
    )
