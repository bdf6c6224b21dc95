"""Turning a finished output that has lost files back into an unfinished one."""

from collections.abc import Callable

from ovd_manifests.manifest import MANIFEST, Manifest, damaged_files, read_manifest
from ovd_manifests.store import Store


def reopen_damaged(out: Store, salvage: Callable[[Manifest, set[str]], set[str]] | None = None) -> None:
    """Remove the damaged files and the manifest. `salvage` may first say which files to remove instead."""
    if out.exists(MANIFEST):
        manifest = read_manifest(out)
        if damaged := set(damaged_files(out, manifest.files)):
            for name in (*(salvage(manifest, damaged) if salvage else damaged), MANIFEST):
                out.remove(name)
