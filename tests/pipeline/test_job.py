"""Whole runs with tiny models, without Ray."""

import json
import shutil
import subprocess
import sys

import numpy as np
import open_clip
import pyarrow.parquet as pq
import pytest
import torch

from ovd_corpus.prompts import BEST_TEMPLATES
from ovd_manifests.errors import UserError
from ovd_manifests.images import decode_image
from ovd_manifests.manifest import read_manifest
from ovd_manifests.shards import read_shard
from ovd_manifests.store import Store
from ovd_pipeline.captioning.local import LocalWriter
from ovd_pipeline.captioning.smolvlm import SmolVLM
from ovd_pipeline.reports.shards import shards_page
from ovd_pipeline.reports.summary import summarise
from ovd_pipeline.reports.verify import verify_output
from tests.pipeline.helpers import (
    InlineRunner,
    caption_rows,
    coco,
    image_bytes,
    picture,
    run,
    write,
    write_coco,
)
from tests.tiny_models import ROUNDING, write_tiny_clip


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    content = coco(5, objects=4)
    content["annotations"] = [item for item in content["annotations"] if item["image_id"] != 1]
    path = write_coco(tmp_path_factory.mktemp("set [1]"), content)
    write(path.parent / "3.jpg", image_bytes(picture())[:-60])
    return path


@pytest.fixture(scope="module")
def finished(dataset, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return out, run(dataset, out, tiny)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def samples(out, manifest):
    return [
        sample for name, count in manifest.shards.items() for sample in read_shard(Store(out), name, count)
    ]


def test_the_output_accounts_for_its_input(finished, dataset):
    out, manifest = finished
    rows, skipped = caption_rows(out), pq.read_table(out / "skipped.parquet").to_pylist()
    assert sorted(int(row["object_id"]) for row in rows + skipped if row["object_id"]) == [
        *range(4),
        *range(8, 20),
    ]
    assert all(len(set(row["captions"])) == 16 for row in rows)
    assert all(caption.startswith(row["name"] + " ") for row in rows for caption in row["captions"])
    stored = samples(out, manifest)
    assert [sample.record.id for sample in stored] == ["0", "1", "2", "4"]
    assert all(sample.image == (dataset.parent / sample.record.file_name).read_bytes() for sample in stored)
    assert [item.captions for s in stored for item in s.record.objects] == [row["captions"] for row in rows]
    classes = pq.read_table(out / "classes.parquet").to_pydict()
    assert classes["object_count"] == [sum(row["name"] == name for row in rows) for name in classes["name"]]
    assert "intact" in verify_output(Store(out)) and not (out / "ovd-work").exists()
    assert "truncated image 4" in summarise(Store(out), manifest)


def test_embeddings_are_open_clips(finished, dataset, tiny, tiny_clip, tmp_path):
    model = open_clip.create_model(f"local-dir:{tiny_clip}").eval()

    def embed(texts):
        return model.encode_text(open_clip.tokenize(texts), normalize=True).detach().numpy()

    sample = samples(*finished)[-1]
    captions = [caption for item in sample.record.objects for caption in item.captions]
    assert sample.embeddings.dtype == np.float16
    np.testing.assert_allclose(sample.embeddings, embed(captions), atol=ROUNDING)
    prompts = embed([template.format("traffic light") for template in BEST_TEMPLATES])
    np.testing.assert_allclose(np.load(finished[0] / "prompts.npy")[1], prompts, atol=ROUNDING)

    manifest = run(dataset, tmp_path, [*tiny, "mean_prompt=true"], with_captions=False)
    mean = embed([template("apple") for template in open_clip.OPENAI_IMAGENET_TEMPLATES]).mean(axis=0)
    np.testing.assert_allclose(
        np.load(tmp_path / "prompts-mean80.npy")[2], mean / np.linalg.norm(mean), atol=ROUNDING
    )
    assert not (tmp_path / "captions").exists() and "captioner" not in manifest.models


def test_plain_webdataset_reads_the_shards(finished):
    program = """
import glob, json, sys, webdataset
shards = webdataset.WebDataset(sorted(glob.glob("shards/*.tar")), shardshuffle=False).decode("pil")
print(json.dumps([[s["json"]["id"], s["jpg"].size, s["npy"].shape] for s in shards]))
assert not any(name.startswith("ovd") for name in sys.modules)
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], cwd=finished[0], capture_output=True, check=True
    )
    assert json.loads(printed.stdout)[:2] == [["0", [64, 48], [64, 32]], ["1", [64, 48], [0, 32]]]


def test_a_finished_run_does_nothing_even_after_its_data_moves(finished, dataset, tiny, copy, tmp_path):
    moved, runner = shutil.copytree(dataset.parent, tmp_path / "moved"), InlineRunner()
    assert run(moved / dataset.name, copy, tiny, runner).files == finished[1].files
    assert runner.ran == []


def test_changed_settings_or_inputs_are_refused(finished, dataset, tiny, copy, tmp_path):
    with pytest.raises(UserError, match=r"margin: was 0\.2, now 0\.0"):
        run(dataset, copy, [*tiny, "margin=0"])
    with pytest.raises(UserError, match="--captions-from"):
        run(dataset, copy, [*tiny, "shard_images=1"])
    with pytest.raises(UserError, match="annotations: not the same"):
        run(dataset, copy, [*tiny, "names.cup=mug"])
    with pytest.raises(UserError, match="command: was 'captions'"):
        run(dataset, copy, tiny, with_captions=False)
    with pytest.raises(UserError, match="do not belong"):
        run(dataset, tmp_path / "new", [*tiny, "seed=1"], captions_from=Store(copy))
    assert "intact" in verify_output(Store(copy))


def test_another_encoder_reuses_the_captions(finished, dataset, tiny, tmp_path):
    settings, runner = (
        [*tiny, f"text_encoder={write_tiny_clip(tmp_path / 'clip', 1)}", "unit_objects=7"],
        InlineRunner(),
    )
    manifest = run(dataset, tmp_path / "out", settings, runner, captions_from=Store(finished[0]))
    assert "captions" not in dict(runner.ran) and caption_rows(tmp_path / "out") == caption_rows(finished[0])
    assert manifest.files["prompts.npy"] != finished[1].files["prompts.npy"]


def test_verify_names_damage_and_a_rerun_repairs_it(finished, dataset, tiny, copy):
    shard = copy / "shards" / "000001.tar"
    write(shard, shard.read_bytes().replace(b"cup", b"cap"))
    with pytest.raises(UserError, match=r"000001\.tar: wrong checksum"):
        verify_output(Store(copy))
    runner = InlineRunner()
    assert run(dataset, copy, tiny, runner).files == finished[1].files
    assert "captions" not in dict(runner.ran) and "intact" in verify_output(Store(copy))


def test_lost_captions_come_back_from_the_shards(finished, dataset, tiny, copy):
    shutil.rmtree(copy / "captions")
    own, runner = write(copy / "work" / "notes.txt", "mine"), InlineRunner()
    (copy / "shards" / "000002.tar").unlink()
    assert run(dataset, copy, tiny, runner).files == finished[1].files
    assert [unit for stage, unit in runner.ran if stage == "captions"] == [4, 5] and own.exists()


def test_parts_complete_one_output_in_any_order(finished, dataset, tiny, tmp_path):
    runners = [InlineRunner() for _ in range(3)]
    assert run(dataset, tmp_path, tiny, runners[0], part=(3, 3)) is None
    assert run(dataset, tmp_path, tiny, runners[1], part=(1, 3)) is None
    with pytest.raises(UserError, match="different run"):
        run(dataset, tmp_path, [*tiny, "seed=2"], part=(2, 3))
    assert run(dataset, tmp_path, tiny, runners[2], part=(2, 3)).files == finished[1].files
    assert [[unit for stage, unit in each.ran if stage == "shards"] for each in runners] == [[2], [0], [1]]
    everything = [unit for each in runners for unit in each.ran]
    assert len(everything) == len(set(everything))


def test_an_image_changed_after_captioning_is_noticed(tiny, tmp_path):
    path = write_coco(tmp_path / "set")
    write(tmp_path / "set" / "0.jpg", image_bytes(picture(1), "BMP"))
    run(path, tmp_path / "out", tiny, part=(1, 2))  # the first shard has to wait for the other part
    write(tmp_path / "set" / "0.jpg", image_bytes(picture(2), "BMP"))
    with pytest.raises(UserError, match=r"0\.jpg has changed"):
        run(path, tmp_path / "out", tiny)


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("RGB", "WEBP")]
)
def test_the_crop_is_cut_from_the_pixels_that_the_trainer_decodes(tiny, tmp_path, monkeypatch, mode, kind):
    content, crops, prepare = coco(1, objects=1), [], SmolVLM.prepare
    content["annotations"][0]["bbox"] = [10, 5, 20, 40]
    path = write_coco(tmp_path / "set", content)
    write(tmp_path / "set" / "0.jpg", image_bytes(picture(size=(48, 64)).convert(mode), kind, orientation=8))
    monkeypatch.setattr(SmolVLM, "prepare", lambda self, crop: crops.append(crop) or prepare(self, crop))
    (sample,) = samples(tmp_path / "out", run(path, tmp_path / "out", tiny))
    pixels = np.asarray(decode_image(sample.image, sample.record.orientation))
    assert pixels.shape == (48, 64, 3)
    np.testing.assert_array_equal(crops[0], pixels[0:48, 6:34])


def test_running_out_of_memory_retries_with_smaller_batches(finished, dataset, tiny, tmp_path, monkeypatch):
    write_texts = LocalWriter.write

    def cramped(self, crops):
        if len(crops) > 1:
            raise torch.OutOfMemoryError
        return write_texts(self, crops)

    monkeypatch.setattr(LocalWriter, "write", cramped)
    assert run(dataset, tmp_path, tiny).counts == finished[1].counts


def test_shortfalls_are_counted(dataset, tiny, tmp_path):
    manifest = run(dataset, tmp_path, [*tiny, "max_tokens=2", "max_rounds=1", "temperature=0.1"])
    short = sum(len(row["captions"]) < 16 for row in caption_rows(tmp_path))
    assert manifest.counts["objects_short_of_captions"] == short > 0


def test_mistakes_stop_the_run_before_it_claims_its_folder(dataset, tiny, tmp_path):
    numbered = write_coco(tmp_path / "set", coco(names=["0", "1"]))
    with pytest.raises(UserError, match="only numbers"):
        run(numbered, tmp_path / "out", tiny)
    with pytest.raises(UserError, match="unknown text_encoder 'RN5'"):
        run(dataset, tmp_path / "out", [*tiny, "text_encoder=RN5"])
    with pytest.raises(UserError, match=r"unknown setting 'margins'.*margin"):
        run(dataset, tmp_path / "out", [*tiny, "margins=0"])
    assert not (tmp_path / "out").exists()


def test_shared_files_hold_no_local_path_yet_the_run_knows_itself(
    finished, dataset, tiny, copy, tmp_path, tmp_path_factory, monkeypatch
):
    write(copy / "report.html", shards_page(Store(copy), read_manifest(Store(copy))))
    root = str(tmp_path_factory.getbasetemp()).encode()
    assert [path for path in copy.rglob("*") if path.is_file() and root in path.read_bytes()] == []
    monkeypatch.setenv("OVD_CACHE", str(tmp_path / "another machine"))
    (copy / "prompts.npy").unlink()
    assert run(dataset, copy, tiny).files == finished[1].files
