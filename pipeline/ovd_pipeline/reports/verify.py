"""Checking an output against its manifest."""

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import MANIFEST, damaged_files, read_manifest
from ovd_manifests.shards import LAYOUT
from ovd_manifests.store import Store

MAX_SHOWN = 20


def verify_output(out: Store) -> str:
    """A line that says all is well, or an error that names each file that is not."""
    manifest = read_manifest(out)
    problems = damaged_files(out, manifest.files)
    if manifest.kind == "shards":
        strays = set(LAYOUT.present(out)) - {MANIFEST, *manifest.files}
        problems |= dict.fromkeys(sorted(strays), "not in the manifest")
    lines = [f"{out.show(name)}: {problem}" for name, problem in problems.items()]
    for noun in ("images", "objects") if manifest.kind == "shards" else ():
        kept, skipped, read = (manifest.counts.get(f"{part}{noun}", 0) for part in ("", "skipped_", "input_"))
        if kept + skipped != read:
            lines.append(f"{kept:,} {noun} kept and {skipped:,} skipped, of {read:,} read")
    if lines:
        more = [f"and {len(lines) - MAX_SHOWN:,} more"] if len(lines) > MAX_SHOWN else []
        advice = "Rerun the command that made it, which repairs it. Move away any file that it does not list."
        raise UserError(
            "\n  ".join([f"{out.show()} does not match its manifest:", *lines[:MAX_SHOWN], *more, advice])
        )
    return f"{out.show()} is intact: {len(manifest.files):,} files match their checksums"
