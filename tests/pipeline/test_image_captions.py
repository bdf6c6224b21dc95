import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from ovd_corpus.prompts import embed_prompts
from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.classes import read_classes
from ovd_manifests.errors import UserError
from ovd_manifests.shards import read_shard
from ovd_manifests.skipped import read_skipped
from ovd_manifests.store import Store
from ovd_pipeline.jobs.corpus.caption_files import read_captions
from ovd_pipeline.jobs.corpus.inputs import read_inputs
from ovd_pipeline.jobs.shards.job import run_job
from ovd_pipeline.reports.inspection import inspect_dataset
from ovd_pipeline.reports.verify import verify_output
from tests.pipeline.helpers import InlineRunner, image_bytes, picture, spec_of, write, write_coco
from tests.tiny_models import ROUNDING

CAPTIONS = ["A dog chases two cats.", "a cat on a park bench", "very quickly", "", "A dog under a park bench"]
CONCEPTS = {0: ["cat", "dog"], 1: ["cat", "park bench"], 4: ["dog", "park bench"]}


def write_coco_captions(data):
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 64, "height": 48} for n in range(5)],
        "annotations": [{"id": n, "image_id": n % 5, "caption": text} for n, text in enumerate(CAPTIONS)]
        + [
            {"id": 5, "image_id": 0, "caption": " It sleeps. \n"},
            {"id": 6, "image_id": 9, "caption": "lost"},
        ],
    }
    write_coco(data / "coco/train2017", content)
    return write(data / "coco/annotations/captions_train2017.json", content)


def write_cc3m(folder, tables=True):
    """Two tar files as img2dataset leaves them. Image 5 failed to download, and image 6 is no picture."""
    folder.mkdir(parents=True)
    captions = [*CAPTIONS, "a zebra", "a dog"]
    for number, rows in enumerate([range(3), range(3, 7)]):
        with (folder / f"{number:05d}.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
            for n in set(rows) - {5}:
                image = b"<html>" if n == 6 else image_bytes(picture(n))
                tar.write({"__key__": str(n), "jpg": image, "txt": captions[n], "json": {"key": n}})
        status = {n: "failed_to_download" if n == 5 else "success" for n in rows}
        table = pa.Table.from_pylist(
            [{"key": str(n), "caption": captions[n], "status": status[n]} for n in rows]
        )
        if tables:
            pq.write_table(table, folder / f"{number:05d}.parquet")
    return folder


def shard(dataset, data, out, tiny_clip, runner=None):
    """Checks what both formats must give, and returns the samples and the reasons for the skips."""
    spec, store = spec_of(dataset, f"text_encoder={tiny_clip}", "shard_images=2", data=data), Store(out)
    manifest = run_job(spec, store, runner or InlineRunner(), with_captions=False)
    samples = [sample for name, count in manifest.shards.items() for sample in read_shard(store, name, count)]
    names, encoder = [record.name for record in read_classes(store)], TextEncoder.load(tiny_clip)
    assert {int(s.record.id): [names[row] for row in s.record.concepts] for s in samples} == CONCEPTS
    assert [record.image_count for record in read_classes(store)] == [2, 2, 2]
    np.testing.assert_allclose(np.load(out / "prompts.npy"), embed_prompts(encoder, names), atol=ROUNDING)
    for image, record, embeddings in samples:
        assert image == image_bytes(picture(int(record.id))) and (record.width, record.height) == (64, 48)
        np.testing.assert_allclose(embeddings, encoder.encode(record.captions), atol=ROUNDING)
    assert "intact" in verify_output(store)
    return samples, sorted((row["image_id"], row["reason"]) for row in read_skipped(store).to_pylist())


@pytest.mark.parametrize("by_path", [False, True])
def test_coco_captions(tmp_path, tiny_clip, by_path):
    path = write_coco_captions(tmp_path)
    samples, skips = shard(path if by_path else "coco_captions", tmp_path, tmp_path / "out", tiny_clip)
    assert samples[0].record.captions == [CAPTIONS[0], "It sleeps."]
    assert skips == [
        ("2", "no concept in its captions"),
        ("3", "blank caption"),
        ("3", "no caption"),
        ("9", "caption of an unknown image"),
    ]


def test_cc3m_through_ray(tmp_path, tiny_clip, runner):
    write_cc3m(tmp_path / "cc3m")
    assert shard("cc3m", tmp_path, tmp_path / "out", tiny_clip, runner)[1] == [
        ("2", "no concept in its captions"),
        ("3", "no caption"),
        ("5", "download failed"),
        ("6", "unreadable image"),
    ]


def test_tar_files_without_tables_on_object_storage(tmp_path, tiny_clip):
    remote = Store(f"memory://{uuid.uuid4()}/downloads")
    for path in write_cc3m(tmp_path / "local", tables=False).iterdir():
        remote.write(path.name, path.read_bytes())
    samples, _ = shard(remote.url, "none", tmp_path / "out", tiny_clip)
    assert [sample.record.captions for sample in samples] == [[CAPTIONS[n]] for n in CONCEPTS]


def test_downloads_can_be_inspected_and_mined(tmp_path):
    write_cc3m(tmp_path / "cc3m")
    assert "commonest: dog 3" in inspect_dataset(spec_of("cc3m", data=tmp_path), Store(tmp_path / "look"))
    pieces = read_inputs(str(tmp_path)).captions["cc3m"]
    assert [text for piece in pieces for text in read_captions(piece)] == [*CAPTIONS, "a zebra", "a dog"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("00001.tar", None, r"00001\.tar is missing"),
        ("00001.tar", b"not a tar file", r"00001\.tar is truncated"),
        ("00001.parquet", b"PAR1", r"00001\.parquet is damaged"),
    ],
)
def test_damaged_downloads_are_named(tmp_path, tiny_clip, name, content, message):
    path = write_cc3m(tmp_path / "cc3m") / name
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UserError, match=message):
        shard("cc3m", tmp_path, tmp_path / "out", tiny_clip)


@pytest.mark.parametrize(
    ("overrides", "with_captions", "message"),
    [([], True, "no boxes to caption"), (["frequency_above=9"], False, "lower --set frequency_above")],
)
def test_jobs_that_cannot_work_are_refused(tmp_path, overrides, with_captions, message):
    spec = spec_of(write_coco_captions(tmp_path), *overrides)
    with pytest.raises(UserError, match=message):
        run_job(spec, Store(tmp_path / "out"), InlineRunner(), with_captions)
