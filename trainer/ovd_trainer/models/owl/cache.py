"""A frozen tower's outputs, remembered by the pixels that gave them. A processor computes each view once."""

from collections.abc import Callable
from functools import lru_cache

from torch import Tensor

from ovd_trainer.seeds import fingerprint

Seen = tuple[Tensor, Tensor]  # an image's features and boxes


class FeatureCache:
    """It stops taking more when it is full. Evicting would lose each view just before its next turn."""

    def __init__(self, megabytes: int) -> None:
        self.room = megabytes * 2**20
        self.kept: dict[tuple[int, ...], Seen] = {}

    def fetch(self, pictures: list[Tensor], see: Callable[[list[Tensor]], list[Seen]]) -> list[Seen]:
        keys = [(fingerprint(picture.contiguous().numpy().data), *picture.shape) for picture in pictures]
        missing = {key: picture for key, picture in zip(keys, pictures, strict=True) if key not in self.kept}
        fresh = dict(zip(missing, see(list(missing.values())), strict=True))
        for key, seen in fresh.items():
            size = sum(tensor.nbytes for tensor in seen)
            if size <= self.room:
                self.room -= size
                self.kept[key] = seen
        return [fresh.get(key) or self.kept[key] for key in keys]

    def mean_bytes(self) -> int:
        return sum(tensor.nbytes for seen in self.kept.values() for tensor in seen) // max(1, len(self.kept))


@lru_cache(maxsize=1)
def shared_cache(megabytes: int, *tower: object) -> FeatureCache:
    """Runs that follow one another in a process share a cache, if they describe their towers alike."""
    return FeatureCache(megabytes)
