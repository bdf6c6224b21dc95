"""OUT/ovd-work: whose output this is, and which units are finished. Removed once the manifest is written.

There are no locks. A run claims the folder by leaving a file and then looking for a rival's, a unit's files
are never replaced once they are there, and its receipt is written after them.
"""

import hashlib
import posixpath
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import (
    FORMAT_VERSION,
    Manifest,
    ModelRef,
    check_version,
    damaged_files,
    write_manifest,
)
from ovd_manifests.skipped import Skip
from ovd_manifests.store import FileInfo, Store

WORK = "ovd-work"  # a name that no folder of the user's has
_CLAIMS = f"{WORK}/claims"


class Claim(msgspec.Struct):
    """What a run's files depend on. The fields are the manifest's."""

    settings: dict[str, Any]
    inputs: dict[str, str]
    models: dict[str, ModelRef]
    units: dict[str, int]
    format_version: int = FORMAT_VERSION


class Receipt(msgspec.Struct, omit_defaults=True):
    files: dict[str, FileInfo]
    counts: dict[str, int] = {}
    skips: list[Skip] = []
    class_counts: dict[int, tuple[int, int]] = {}  # objects and images, by class row
    seconds: float = 0


def read_claim(out: Store) -> Claim | None:
    """The claim of an unfinished run, if there is one."""
    names = {name.rpartition("-")[0]: name for name in out.sizes(_CLAIMS)}
    if len(names) > 1:
        raise _rivals(out)
    for name in names.values():
        claim = msgspec.json.decode(out.read(name), type=Claim)
        check_version(claim.format_version, out.show(name))
        return claim
    return None


def _rivals(out: Store) -> UserError:
    return UserError(
        f"two different runs were started on {out.show()}: stop one and rerun, or use another --out"
    )


class Ledger:
    def __init__(self, out: Store, claim: Claim) -> None:
        self.out, self.claim = out, claim
        self.digest = hashlib.sha256(msgspec.json.encode(claim, order="sorted")).hexdigest()[:16]

    def stake(self) -> None:
        """Claim the folder. Runs with the same claim may share it."""
        if read_claim(self.out) == self.claim:
            return
        name = f"{_CLAIMS}/{self.digest}-{uuid.uuid4().hex}.json"
        self.out.write(name, msgspec.json.encode(self.claim))
        if any(self.digest not in other for other in self.out.sizes(_CLAIMS)):
            self.out.remove(name)
            raise _rivals(self.out)

    def scratch(self, name: str) -> str:
        """The name for a file that only this run needs."""
        return f"{WORK}/{self.digest}/{name}"

    def write(self, name: str, data: bytes | memoryview) -> dict[str, FileInfo]:
        """Store a unit's file, unless another attempt already has."""
        with self.out.create(name, replace=False) as file:
            file.write(data)
        return {name: self.out.describe(name)}

    def commit(self, stage: str, unit: int, receipt: Receipt) -> None:
        self.out.write(self.scratch(f"receipts/{stage}/{unit:06d}.json"), msgspec.json.encode(receipt))

    def receipts(self, stage: str) -> dict[int, Receipt]:
        """Of the finished units, in order. A unit whose file has since gone or changed size is unfinished."""
        names = list(self.out.sizes(self.scratch(f"receipts/{stage}")))
        with ThreadPoolExecutor() as pool:
            found = {
                int(posixpath.basename(name).removesuffix(".json")): msgspec.json.decode(data, type=Receipt)
                for name, data in zip(names, pool.map(self.out.read, names), strict=True)
            }
        files = {name: info for receipt in found.values() for name, info in receipt.files.items()}
        damaged = damaged_files(self.out, files, checksums=False)
        for name in damaged:
            self.out.remove(name)
        return {unit: found[unit] for unit in sorted(found) if not damaged.keys() & found[unit].files.keys()}

    def close(self, manifest: Manifest) -> None:
        write_manifest(self.out, manifest)
        clean_up(self.out, manifest)


def clean_up(out: Store, manifest: Manifest) -> None:
    """Remove what only an unfinished run needs."""
    for folder in {posixpath.dirname(name) for name in manifest.files}:
        out.remove_partial_files(folder)
    out.remove(WORK)
