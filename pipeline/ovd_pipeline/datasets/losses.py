"""Stopping a run that would lose much of its dataset, since that has one cause which the user can mend."""

from collections import Counter
from collections.abc import Sequence

from ovd_manifests.errors import UserError
from ovd_manifests.skipped import Skip
from ovd_manifests.store import Store
from ovd_pipeline.datasets.image_files import AMBIGUOUS, LINKED, MISSING, ImageFinder
from ovd_pipeline.datasets.source import EARLIER_ANNOTATION, NOT_A_REGION
from ovd_pipeline.datasets.spec import Spec, download_advice

NOT_FOUND = (MISSING, AMBIGUOUS, LINKED)
# Reasons that are no fault of the data. Images that are not found have a limit of their own.
_NOT_LOST = {
    *("novel class", "class outside the benchmark", "crowd", "duplicate box", "no objects left"),
    *("LVIS validation image", "LVIS-rare name", "excluded name"),
    *(EARLIER_ANNOTATION, NOT_A_REGION, *NOT_FOUND),
}


def require_images(spec: Spec, skips: Sequence[Skip], found: int, finder: ImageFinder) -> None:
    absent = list({skip.image_id: skip for skip in reversed(skips) if skip.reason in NOT_FOUND}.values())
    wanted = len(absent) + found
    # In a handful of images, one or two missing files are no sign of a wrong folder.
    if len(absent) > spec.max_missing * wanted and (len(absent) >= 5 or 2 * len(absent) > wanted):
        first = absent[-1]
        example = finder.example()
        folders = list(dict.fromkeys(store.url for store in finder.stores if store.exists()))
        lines = [
            f"{len(absent):,} of {wanted:,} images were not found.",
            f"  the annotations name, for example: {first.name or first.image_id} ({first.reason})",
            f"  a file that is there: {example}" if example else "  there are no image files",
            f"  searched: {', '.join(folders or spec.images)}",
        ]
        if spec.downloads or spec.format == "visual_genome":  # whose folders are known, and not only tried
            lines += [f"  not there: {folder}" for folder in spec.images if not Store(folder).exists()]
        lines.append("Give their folder with --images DIR, or go on without them with --set max_missing=1.")
        raise UserError("\n".join(lines + download_advice(spec, ["DATASET", "--again"])))
    if not found:
        reasons = Counter(skip.reason for skip in skips if skip.object_id is None)
        raise UserError(f"{spec.annotations} gives no usable image{_listed(reasons)}")


def require_objects(skips: Sequence[Skip], kept: int, max_lost: float) -> None:
    of_objects = [skip for skip in skips if skip.object_id is not None]
    lost = [skip for skip in of_objects if skip.reason not in _NOT_LOST]
    if max_lost < 1 and (not kept or len(lost) > max_lost * (len(lost) + kept)):
        reasons = Counter(skip.reason for skip in lost or of_objects)
        example = f" One is object {lost[0].object_id} of image {lost[0].image_id}." if lost else ""
        problem = (
            f"only {kept:,} of {len(lost) + kept:,} objects are usable" if kept else "no objects are left"
        )
        raise UserError(
            f"{problem}{_listed(reasons) or ', since the annotations hold none'}.{example}\n"
            "Mend the annotations, or go on without them with --set max_lost=1."
        )


def _listed(reasons: Counter[str]) -> str:
    return "".join(f"; {reason}: {count:,}" for reason, count in reasons.most_common())
