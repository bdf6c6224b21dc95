from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import tiny_models

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return tiny_models.write_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def tiny_captioner(tmp_path_factory):
    return tiny_models.write_tiny_captioner(tmp_path_factory.mktemp("captioner"))


@pytest.fixture(scope="session")
def runner():
    """One private Ray for every test that needs one."""
    from ovd_pipeline.runner import Runner

    with Runner() as shared:
        yield shared


@pytest.fixture(scope="session")
def shared_data():
    """Excerpts of the real datasets, where a checkout has them beside it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no real sample data beside the checkout")
    return folder
