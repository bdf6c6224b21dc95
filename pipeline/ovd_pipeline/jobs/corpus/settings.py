"""The settings of `corpus-clusters`."""

from typing import Annotated

from msgspec import Meta

from ovd_manifests.settings import Positive, Settings


class CorpusSettings(Settings, frozen=True, kw_only=True):
    text_encoder: str = "RN50"
    template: Annotated[str, Meta(pattern=r"\{\}")] = "a photo of a {}"
    frequency_above: Annotated[int, Meta(ge=0)] = 100  # mentions within one caption source
    imagenet: bool = True  # include ImageNet-21k's names
    stand_in: bool | None = None  # None: when there is ImageNet but no captions
    clusters: Annotated[tuple[Positive, ...], Meta(min_length=1)] | Positive = (128, 1024)
    iterations: Positive = 12
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    threads: Positive | None = None  # for each worker

    @property
    def cluster_counts(self) -> list[int]:
        return sorted(set(self.clusters)) if isinstance(self.clusters, tuple) else [self.clusters]
