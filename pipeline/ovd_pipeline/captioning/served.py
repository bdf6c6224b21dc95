"""A captioner behind a server as a `Writer`. Its samples pass the same rules as a local captioner's."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_pipeline.captioning.caption_rules import Collection, opening_for
from ovd_pipeline.captioning.describing import Describer
from ovd_pipeline.captioning.interface import Crop, Texts, Turn
from ovd_pipeline.captioning.pretrained import SIDE
from ovd_pipeline.captioning.questions import fill
from ovd_pipeline.captioning.server import Server
from ovd_pipeline.captioning.settings import CaptionSettings


class ServedWriter:
    """Works on `requests` crops at once. Each one's requests go in turn, so that a server can cache it."""

    answers_questions = True

    def __init__(self, reference: ModelRef, settings: CaptionSettings, requests: int, samples: int) -> None:
        self.settings = settings
        self.server = Server(settings.captioner, requests)
        if self.server.model_name != reference.revision:
            raise UserError(f"the server's model is no longer {reference.revision}: serve it, and rerun")
        self.pool = ThreadPoolExecutor(requests)
        self.samples = samples  # in one request
        self.describer = Describer(settings)

    def has_work(self, crop: Crop) -> bool:
        return bool(self.settings.captions_per_object or self.describer.questions_for(crop))

    def prepare(self, crop: Image.Image) -> str:
        picture = io.BytesIO()
        crop.resize((SIDE, SIDE), Image.Resampling.LANCZOS).save(picture, "JPEG", quality=95, subsampling=0)
        return f"data:image/jpeg;base64,{base64.b64encode(picture.getvalue()).decode()}"

    def write(self, crops: Sequence[Crop]) -> list[Texts]:
        return list(self.pool.map(self._texts, crops))

    def _texts(self, crop: Crop) -> Texts:
        def next_tokens(turns: Sequence[Turn]) -> list[list[tuple[str, float]]]:
            return [self.server.next_tokens(crop.pixels, turn.prompt, turn.opening) for turn in turns]

        descriptions, negatives = self.describer.describe([crop], next_tokens)[0]
        return Texts(self._captions(crop), descriptions, negatives)

    def _captions(self, crop: Crop) -> list[str]:
        settings = self.settings
        collection = Collection(crop, settings)
        while wanted := collection.next_round():
            while wanted and collection.room:
                count = min(wanted, self.samples)
                wanted -= count
                samples = self.server.sample(
                    crop.pixels,
                    settings.in_context(fill(settings.prompt, name=crop.name)),
                    opening_for(crop.name, settings),
                    n=count,
                    seed=int(collection.random.integers(2**30)),
                    max_tokens=settings.max_tokens,
                    temperature=settings.temperature,
                    top_k=settings.top_k,
                    top_p=settings.top_p,
                    min_p=0,  # llama.cpp would otherwise drop more tokens
                )
                for sample in samples:
                    collection.offer_unruled(*sample)
        return collection.captions
