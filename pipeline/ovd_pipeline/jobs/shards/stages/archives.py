"""The archives stage: a tar file of downloaded images in, the place of each image within it out."""

from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats.img2dataset import find_images, places_bytes
from ovd_pipeline.engine.ledger import Receipt
from ovd_pipeline.engine.task import Hardware
from ovd_pipeline.jobs.shards.context import Context


class ArchiveStage:
    def __init__(self, context: Context, archives: list[str], hardware: Hardware) -> None:
        self.context = context
        self.archives = archives

    def __call__(self, unit: int) -> Receipt:
        archive = self.archives[unit]
        places = find_images(Store(self.context.spec.annotations), archive)
        return Receipt(self.context.ledger.write(self.context.places_name(archive), places_bytes(places)))
