from unittest.mock import Mock

import pytest
from botocore.exceptions import NoCredentialsError

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.reports.verify import verify_output
from tests.pipeline.helpers import InlineRunner, coco, run, write_coco


def test_a_run_from_and_to_s3_equals_a_local_one(bucket, tiny, tmp_path):
    dataset, remote, out = (
        write_coco(tmp_path / "set" / "train", coco(4)),
        Store(f"{bucket}/set"),
        f"{bucket}/out",
    )
    for path in dataset.parent.iterdir():
        remote.write(f"train/{path.name}", path.read_bytes())
    assert run(remote.url, out, tiny, part=(1, 2)) is None
    runner = InlineRunner()
    manifest = run(remote.url, out, tiny, runner)
    assert [unit for stage, unit in runner.ran if stage == "captions"] == [1]
    assert manifest.files == run(dataset, tmp_path / "out", tiny).files
    assert "intact" in verify_output(Store(out)) and not remote.fs.find(f"{out}/ovd-work")
    with pytest.raises(UserError, match="different run"):
        run(remote.url, out, [*tiny, "seed=1"])


def test_a_failed_write_leaves_nothing(bucket):
    store = Store(bucket)
    with pytest.raises(RuntimeError), store.create("half/file") as file:
        file.write(b"some")
        raise RuntimeError
    assert store.entries("half") == []


def test_a_client_without_credentials_gives_a_message(bucket, monkeypatch):
    store = Store(bucket)
    monkeypatch.setattr(store.fs, "exists", Mock(side_effect=NoCredentialsError()))
    with pytest.raises(UserError, match=f"cannot reach {bucket}: Unable to locate credentials"):
        store.exists()
