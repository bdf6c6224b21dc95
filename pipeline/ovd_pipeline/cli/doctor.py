"""ovd-pipeline doctor."""

from functools import partial

from ovd_manifests.cli import Overrides


def doctor(overrides: Overrides = None) -> None:
    """Check this machine and time the captioner. It needs no network and no data."""
    from ovd_corpus.machine import run_doctor
    from ovd_pipeline.doctor.examination import examine

    run_doctor(partial(examine, overrides or []))
