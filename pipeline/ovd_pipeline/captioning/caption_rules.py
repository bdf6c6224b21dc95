"""Which of a captioner's samples become an object's captions. Local and served captioners share this."""

import hashlib
import math

import numpy as np

from ovd_corpus.names import name_key
from ovd_pipeline.captioning.interface import Crop
from ovd_pipeline.captioning.phrases import (
    answer_opening,
    first_sentence,
    has_number,
    has_weed,
    is_finished,
    may_open,
    naming_pattern,
    talks_about_picture,
)
from ovd_pipeline.captioning.settings import CaptionSettings

OVERSAMPLING = 1.5  # about a quarter of samples overrun the token cap or repeat another


def samples_per_round(settings: CaptionSettings) -> int:
    """For each crop in the first round, and the most in any other."""
    factor = OVERSAMPLING if settings.select == "none" else max(OVERSAMPLING, settings.candidates)
    return max(4, math.ceil(factor * settings.captions_per_object))


def opening_for(name: str, settings: CaptionSettings) -> str:
    return answer_opening(name) if settings.prefix == "name" else ""


class Collection:
    """One crop's captions so far. With `select`, it keeps every candidate of the first round."""

    def __init__(self, crop: Crop, settings: CaptionSettings) -> None:
        digest = hashlib.sha256(f"{settings.seed}/{crop.key}".encode()).digest()
        self.random = np.random.default_rng(int.from_bytes(digest[:16]))
        self.settings = settings
        self.prefix = crop.name if settings.prefix == "name" else ""
        self.naming = naming_pattern(crop.name) if settings.prefix == "contains" else None
        self.seen = {name_key(article + crop.name) for article in ("", "a", "an", "the")}
        self.captions: list[str] = []
        self.rounds = 0
        self.room = 0  # for captions from this round

    def next_round(self) -> int:
        """Begin a round, and give the number of samples to draw in it: none when the crop is done."""
        settings = self.settings
        most = samples_per_round(self.settings)
        self.rounds += 1
        self.room = max(0, settings.captions_per_object - len(self.captions))
        if not self.room or self.rounds > settings.max_rounds:
            return 0
        if self.rounds == 1:
            self.room = self.room if settings.select == "none" else most
            return most
        # A crop that is still short has shown that few of its samples count, so each retry draws more.
        return min(most, self.room * 3 * 2 ** min(self.rounds - 2, 8))

    def offer(self, continuation: str) -> None:
        """A sample that has ended, and whose tokens kept to `TokenRules`."""
        caption = " ".join((self.prefix + continuation).split())
        key = name_key(caption)
        if not self.room or key in self.seen or not is_finished(continuation):
            return
        if self.naming and not self.naming.search(caption):
            return
        beyond_name = self._beyond_name(continuation)
        if self.settings.weed and (talks_about_picture(beyond_name) or has_number(beyond_name)):
            return
        self.seen.add(key)
        self.captions.append(caption)
        self.room -= 1

    def offer_unruled(self, text: str, has_stopped: bool) -> None:
        """A sample from a server, where no token could be barred: the same rules apply to its words."""
        sentence = first_sentence(text, has_stopped)
        if not may_open(sentence, after_name=bool(self.prefix)):
            return
        if not (self.settings.weed and has_weed(self._beyond_name(sentence))):
            self.offer(sentence)

    def _beyond_name(self, continuation: str) -> str:
        return self.naming.sub("it", continuation) if self.naming else continuation
