import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from ovd_corpus.image_encoder import ImageEncoder
from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.captioning.interface import Request
from ovd_pipeline.captioning.selection import choose_captions, word_pushes
from ovd_pipeline.captioning.style_model import load_style_model
from ovd_pipeline.datasets.geometry import crop_with_margin
from ovd_pipeline.jobs.captioner import processes
from ovd_pipeline.jobs.captioner.job import embed_and_train
from ovd_pipeline.jobs.captioner.settings import StyleSettings
from ovd_pipeline.jobs.captioner.vg_phrases import read_vg_phrases
from ovd_pipeline.jobs.shards.class_means import choose_references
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
from tests.pipeline.test_captioners import compare, load
from tests.tiny_models import WORDS, tiny_tokenizer


def test_selection_prefers_what_sets_the_crop_apart_and_avoids_repeats():
    texts = np.array([[1, 0, 0], [0, 1, 0], [0, 0.99, 0], [0, 0, 1]], np.float32)
    crop, typical = np.array([0.9, 0.3, 0.28]), np.array([0.9, 0, 0])
    assert choose_captions(texts, crop - typical, 2) == [1, 3]
    assert sorted(choose_captions(texts, crop - typical, 9)) == [0, 1, 2, 3]
    assert choose_captions(texts[:0], crop - typical, 2) == []


def test_words_are_pushed_by_how_far_they_stand_out():
    words = torch.eye(26)
    pushes = word_pushes(words, torch.stack([7 * words[3], -words[4], 0 * words[0]]))
    torch.testing.assert_close(pushes[0], torch.where(words[3] > 0, 4, -0.2))  # five deviations, capped
    torch.testing.assert_close(pushes[1], torch.where(words[4] > 0, -1, 0.2))
    assert not pushes[2].any()


@given(st.lists(st.integers(0, 3), max_size=60))
def test_each_class_gets_up_to_eight_references(classes):
    classes = np.array(classes, int)
    chosen = choose_references(classes, 0)
    assert list(chosen) == sorted(set(chosen))
    assert list(np.bincount(classes[chosen])) == list(np.minimum(8, np.bincount(classes)))


def test_selected_captions_fit_their_crops_better(tiny, tiny_clip, tmp_path):
    dataset, texts, images = (
        write_coco(tmp_path / "set"),
        TextEncoder.load(tiny_clip),
        ImageEncoder(tiny_clip),
    )
    fits = {}
    for mode in ("none", "clip"):
        run(dataset, tmp_path / mode, [*tiny, f"select={mode}"])
        rows = caption_rows(tmp_path / mode)
        assert all(len(set(row["captions"])) == 16 for row in rows)
        crops = images.encode(
            [images.prepare(crop_with_margin(picture(int(r["image_id"])), r["bbox"], 0.2)) for r in rows]
        )
        crops -= crops.mean(axis=0)
        fits[mode] = np.mean(
            [texts.encode(row["captions"]) @ crop for row, crop in zip(rows, crops, strict=True)]
        )
    assert fits["clip"] > fits["none"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two pictures, each with its own words in each style; image 0 belongs to the benchmark."""
    folder, content = tmp_path_factory.mktemp("data"), coco(41)
    for image in content["images"]:
        image["coco_url"] = f"http://images.cocodataset.org/train2017/{image['id']}.jpg"
        write(folder / "coco/train2017" / image["file_name"], image_bytes(picture(image["id"] % 2)))
        write(folder / "vg/VG_100K" / image["file_name"], image_bytes(picture(image["id"] % 2)))
    content["annotations"] = [
        {"image_id": n, "caption": f"A cup near {['grass', 'water'][n % 2]}."} for n in range(41)
    ]
    write(folder / "coco/annotations/captions_train2017.json", content)
    write(folder / "vg/image_data.json", [{"image_id": n, "coco_id": n} for n in range(41)])
    region = {"x": 0, "y": 0, "width": 64, "height": 48}
    regions = [
        {"id": n, "regions": [region | {"phrase": f"cup {['red', 'blue'][n % 2]}"}]} for n in range(41)
    ]
    write(folder / "vg/region_descriptions.json", regions)
    write(folder / "lvis/lvis_v1_val.json", {"images": [{"id": 0}]})
    return folder


@pytest.fixture(scope="module")
def settings(tiny_clip, tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("gpt2"),
        tiny_tokenizer(["<end>", "<pad>"], WORDS + " cup description:"),
    )
    torch.manual_seed(0)
    config = hf.GPT2Config(
        vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    hf.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    sizes = {"batch": 16, "device_batch": 8, "epochs": 25, "learning_rate": 0.01, "held_out": 0.2}
    return StyleSettings(image_encoder=tiny_clip, language_model=str(folder), exclude=("lvis_val",), **sizes)


@pytest.fixture(scope="module")
def trained(data, settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("style")
    return out, embed_and_train(settings, str(data), [], Store(out), InlineRunner())


def test_it_learns_from_the_image_and_leaves_the_benchmark_out(trained, data, settings):
    out, manifest = trained
    losses = json.loads((out / "style_captioner.json").read_text())["held_out_loss"]
    assert 2 * losses["after"] < losses["images_shuffled"] < losses["before"]
    assert (manifest.counts["skipped images: validation image"], manifest.counts["crops"]) == (2, 80)
    assert "intact" in verify_output(Store(out))
    runner = InlineRunner()
    assert embed_and_train(settings, str(data), [], Store(out), runner) == manifest and not runner.ran


def test_two_processes_share_each_batch_and_learn_as_one_does(trained, data, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "process_count", lambda: 2)
    embed_and_train(settings, str(data), [], Store(tmp_path), InlineRunner())
    alone, shared = (
        json.loads((out / "style_captioner.json").read_text())["held_out_loss"]
        for out in (trained[0], tmp_path)
    )
    assert shared["before"] == pytest.approx(alone["before"], rel=0.01)
    assert shared["after"] == pytest.approx(alone["after"], abs=0.05)
    assert "intact" in verify_output(Store(tmp_path))


def test_a_damaged_captioner_is_not_called_complete(trained, data, settings, tmp_path):
    out = shutil.copytree(trained[0], tmp_path / "copy")
    (out / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"model\.safetensors: missing"):
        embed_and_train(settings, str(data), [], Store(out), InlineRunner())


def test_folders_that_only_other_commands_can_use_are_no_sources(tmp_path):
    write(tmp_path / "vg" / "image_data.json", [])
    write(tmp_path / "cc3m" / "Train_GCC-training.tsv", "a cat\thttp://example.invalid/cat")
    with pytest.raises(UserError, match="nothing to train on"):
        embed_and_train(StyleSettings(), str(tmp_path), [], Store(tmp_path / "out"), InlineRunner())


@pytest.mark.parametrize(
    ("style", "expected"), [("region", ["red", "blue"]), ("scene", ["near grass", "near water"])]
)
def test_it_is_a_captioner_like_any_other(trained, tiny, tmp_path, style, expected):
    content = coco(2, objects=1, names=["cup"])
    for item in content["annotations"]:
        item["bbox"] = [0, 0, 64, 48]
    overrides = [*tiny, f"captioner={trained[0]}", f"style={style}", "top_k=1", "max_rounds=1"]
    run(write_coco(tmp_path / "set", content), tmp_path / "out", overrides)
    assert [row["captions"] for row in caption_rows(tmp_path / "out")] == [
        [f"cup {words}"] for words in expected
    ]


def test_its_shared_prompt_logits_are_its_own(trained):
    (captioner, _), (model, tokenizer, _) = load(str(trained[0])), load_style_model(trained[0])

    def reference(request, tokens):
        image = torch.from_numpy(captioner.images.encode([request.pixels]))
        prompt = tokenizer(f"Region description: {request.name}").input_ids
        return model.language_model(inputs_embeds=model.embed(image, torch.tensor([prompt + tokens]))).logits[
            0, -1
        ]

    names = ["cup", "old street light", "wall"]
    compare(
        captioner,
        [Request(captioner.prepare(picture(n)), name, f" A {name}") for n, name in enumerate(names)],
        reference,
    )


def test_it_distils_an_earlier_run(data, settings, tiny, tmp_path):
    run(write_coco(tmp_path / "set"), tmp_path / "run", tiny)
    brief = StyleSettings(
        **{key: getattr(settings, key) for key in settings.__struct_fields__} | {"epochs": 1}
    )
    manifest = embed_and_train(
        brief, str(data), [str(tmp_path / "run")], Store(tmp_path / "out"), InlineRunner()
    )
    assert manifest.counts == {"crops": 6, "region captions": 96}


def test_it_refuses_to_train_without_the_list_of_validation_images(data, tmp_path):
    with pytest.raises(UserError, match=r"instances_val2017\.json is needed"):
        embed_and_train(StyleSettings(), str(data), [], Store(tmp_path), InlineRunner())


def test_real_vg_phrases(shared_data):
    objects = [item for image in read_vg_phrases(str(shared_data / "vg"), True) for item in image.objects]
    by_style = {
        style: [o for o in objects if o.names == [style]] for style in ("region", "attribute", "relation")
    }
    assert (len(by_style["region"]), len(by_style["relation"])) == (1277, 223)
    assert (by_style["relation"][0].captions, by_style["relation"][0].bbox) == (
        ["man wears backpack"],
        (324, 320, 142, 255),
    )
    assert by_style["attribute"][1].captions == ["backpack is silver"]
