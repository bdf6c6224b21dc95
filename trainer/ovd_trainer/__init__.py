"""The trainer: a shard loader, detectors, the training loop, evaluation and free-text detection."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ovd_trainer.inference.detector import Detection, Detector, Result

__all__ = ["Detection", "Detector", "Result"]


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `--help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ovd_trainer.inference import detector

    return getattr(detector, name)
