"""The public name of the runner, for programs that start Ray the way ovdkit does."""

from ovd_pipeline.engine.runner import Runner

__all__ = ["Runner"]
