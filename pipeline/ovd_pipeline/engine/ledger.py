"""Which units of a run are finished. A unit's files are never replaced, and its receipt follows them."""

import posixpath
from concurrent.futures import ThreadPoolExecutor

import msgspec

from ovd_manifests.checksums import FileInfo
from ovd_manifests.manifest import damaged_files
from ovd_manifests.ownership.claims import WORK, Claim
from ovd_manifests.skipped import Skip
from ovd_manifests.store import Store


class Receipt(msgspec.Struct, omit_defaults=True):
    files: dict[str, FileInfo]
    counts: dict[str, int] = {}
    skips: list[Skip] = []
    class_counts: dict[int, tuple[int, int]] = {}  # objects and images, by class row
    seconds: float = 0
    ran: dict[str, str] = {}  # see `FastPaths.ran`
    memory: int = 0  # its worker's peak so far, in bytes
    gpu_memory: int = 0


class Ledger:
    def __init__(self, out: Store, claim: Claim) -> None:
        self.out = out
        self.claim = claim
        self.digest = claim.digest()

    def scratch(self, name: str) -> str:
        """The name for a file that only this run needs."""
        return f"{WORK}/{self.digest}/{name}"

    def write(self, name: str, data: bytes | memoryview) -> dict[str, FileInfo]:
        """Store a unit's file, unless another attempt already has."""
        with self.out.create(name, replace=False) as file:
            file.write(data)
        return {name: self.out.file_info(name)}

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
