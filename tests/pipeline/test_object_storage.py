from unittest.mock import Mock

import pytest
from botocore.exceptions import NoCredentialsError
from s3fs import S3FileSystem

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats import img2dataset
from ovd_pipeline.reports.verify import verify_output
from tests.pipeline.helpers import InlineRunner, coco, run, write_coco
from tests.pipeline.test_image_captions import write_cc3m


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
    assert [unit for stage, unit in runner.ran if stage == "captions"] == [1, 2]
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


@pytest.fixture
def requests(bucket, monkeypatch):
    """Each call to S3, which here refuses whatever lies outside `team/`, as a policy for that prefix does."""
    calls = []
    call_s3 = S3FileSystem._call_s3

    async def limited(self, method, *more, **options):
        calls.append((method, options))
        if not options.get("Key", options.get("Prefix", "")).startswith("team/"):
            raise PermissionError("Access Denied")
        return await call_s3(self, method, *more, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", limited)
    return calls


def test_credentials_for_one_prefix_are_enough(bucket, requests, tiny, tmp_path):
    run(write_coco(tmp_path), f"{bucket}/team", tiny, with_captions=False)
    assert "intact" in verify_output(Store(f"{bucket}/team"))
    assert "create_bucket" not in dict(requests)


def test_a_mistyped_bucket_is_not_created(bucket, tiny, tmp_path):
    with pytest.raises(UserError, match=r"cannot write .*-typo/out.*bucket does not exist"):
        run(write_coco(tmp_path), f"{bucket}-typo/out", tiny, with_captions=False)
    assert not Store(f"{bucket}-typo").exists()


def test_glob_characters_in_the_output_are_plain_text(bucket, tiny, tmp_path):
    neighbour = Store(f"{bucket}/run1")
    neighbour.write("ovd-work/mine", b"mine")
    run(write_coco(tmp_path), f"{bucket}/run[1]", tiny, with_captions=False)
    assert "intact" in verify_output(Store(f"{bucket}/run[1]")) and neighbour.read("ovd-work/mine") == b"mine"
    assert Store(f"{bucket}/run[1]").names("ovd-work") == []


def test_each_tar_file_is_searched_once_however_many_workers_read_it(bucket, tiny, tmp_path, monkeypatch):
    remote = Store(f"{bucket}/cc3m")
    for path in write_cc3m(tmp_path / "cc3m").iterdir():
        remote.write(path.name, path.read_bytes())
    searched = Mock(side_effect=img2dataset._members)
    monkeypatch.setattr(img2dataset, "_members", searched)
    settings = [*tiny, "format=webdataset", "shard_images=1", "frequency_above=0"]
    results = [run(remote.url, tmp_path / "out", settings, None, False, part=(n, 3)) for n in (1, 2, 3)]
    assert results[-1].counts["images"] == 3
    assert [call.args[1] for call in searched.call_args_list] == ["00000.tar", "00001.tar"]
