import os
import shutil
import uuid
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from hypothesis import HealthCheck, settings

from tests import tiny_models

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, OVD_CACHE=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return tiny_models.write_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def tiny_owl(tmp_path_factory):
    return tiny_models.write_tiny_owl(tmp_path_factory.mktemp("owl"))


@pytest.fixture(scope="session")
def tiny_captioner(tmp_path_factory):
    return tiny_models.write_tiny_captioner(tmp_path_factory.mktemp("captioner"))


@pytest.fixture(scope="session")
def runner():
    """One private Ray for every test that needs one."""
    from ovd_pipeline.engine.runner import Runner

    with Runner() as shared:
        yield shared


@pytest.fixture(scope="session")
def shared_data():
    """Excerpts of the real datasets, where a checkout has them beside it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no real sample data beside the checkout")
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_clip, tiny_captioner):
    """Settings for a whole run in seconds, cut into several units."""
    return [f"text_encoder={tiny_clip}", f"captioner={tiny_captioner}", "unit_objects=3", "shard_images=2"]


@pytest.fixture(scope="session")
def s3_server():
    """An S3 server on loopback, or the one at OVD_TEST_S3, with dummy keys and no metadata look-ups."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    environment = {
        "AWS_ENDPOINT_URL": os.environ.get(
            "OVD_TEST_S3", f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        ),
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with mock.patch.dict(os.environ, environment):
        yield environment["AWS_ENDPOINT_URL"]
    server.stop()


@pytest.fixture
def bucket(s3_server):
    name = f"test-{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture
def released(tmp_path):
    """A copy of what ovdkit 0.2 stored."""
    return shutil.copytree(Path(__file__).parent / "released" / "1", tmp_path / "released")
