"""What a checkpoint has been trained on, and whether that overlaps an evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ovd_corpus.names import name_key
from ovd_manifests.classes import ClassRecord
from ovd_manifests.records import ImageRecord
from ovd_trainer.seeds import fingerprint, stable_hash


def image_fingerprints(image: bytes, record: ImageRecord) -> list[int]:
    """An image is known by its bytes and by its COCO id, which Visual Genome's re-encoded copies keep."""
    return [fingerprint(image)] + ([stable_hash("coco", record.coco_id)] if record.coco_id else [])


@dataclass
class History:
    images: set[int] = field(default_factory=set)
    class_names: set[str] = field(default_factory=set)

    def saw_image(self, fingerprints: Iterable[int]) -> bool:
        return not self.images.isdisjoint(fingerprints)

    def seen_novel_classes(self, classes: Sequence[ClassRecord]) -> list[str]:
        seen = set(map(name_key, self.class_names))
        return [each.name for each in classes if each.novel and name_key(each.name) in seen]
