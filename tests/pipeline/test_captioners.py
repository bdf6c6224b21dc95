"""Each family's logits against its own plain forward pass over the whole text."""

import copy
import json

import numpy as np
import pytest
import skimage.data
import torch
import transformers as hf
from PIL import Image

from ovd_corpus.hardware import choose_dtype
from ovd_corpus.int8 import LARGEST, LARGEST_WEIGHT, has_int8
from ovd_manifests.errors import UserError
from ovd_pipeline.captioning.files import captioner_folder, captioner_reference
from ovd_pipeline.captioning.interface import Crop, Request, Turn
from ovd_pipeline.captioning.loading import load_captioner
from ovd_pipeline.captioning.phrases import answer_opening
from ovd_pipeline.captioning.pretrained import load_model
from ovd_pipeline.captioning.settings import CaptionSettings
from tests.pipeline import tiny_families
from tests.pipeline.helpers import caption_rows, picture, run, write, write_coco
from tests.pipeline.test_sampler import captions_of

CPU = torch.device("cpu")
NAMES = ["cup", "wooden street light (old)", "apple"]
# Rows branch, retire and leave whole crops behind.
STEPS = [[0, 0, 0, 1, 2, 2], [0, 2, 2, 4, 5], [1, 3, 3]]


def load(name, device=CPU, **settings):
    settings = CaptionSettings(captioner=name, **{"precision": "float32"} | settings)
    return load_captioner(captioner_reference(name), settings, device), settings


@torch.no_grad()
def compare(captioner, requests, reference, atol=2e-4, rounds=2):
    """`reference(request, tokens)` gives the logits that should follow those tokens."""
    generator, decoding = np.random.default_rng(0), captioner.start(requests, 4, len(STEPS) + 1)
    for _ in range(rounds):
        logits, rows = decoding.restart(), [(request, []) for request in requests]
        for parents in [*STEPS, None]:
            expected = torch.stack([reference(*row) for row in rows])
            torch.testing.assert_close(logits.cpu(), expected, atol=atol, rtol=1e-4)
            if parents:
                parents = np.array([parent for parent in parents if parent < len(rows)])
                tokens = generator.integers(20, 90, len(parents))
                rows = [(rows[p][0], [*rows[p][1], t]) for p, t in zip(parents, tokens.tolist(), strict=True)]
                logits = decoding.step(parents, tokens)


def chat_reference(folder, prompt):
    model, processor = load_model(folder, CPU, torch.float32)

    def reference(request, tokens):
        content = [{"type": "image"}, {"type": "text", "text": prompt.replace("{name}", request.name)}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        image = Image.fromarray(np.asarray(getattr(request.pixels, "pixels", request.pixels))[..., :3])
        sizes = {"do_resize": False} if model.config.model_type == "idefics3" else {}
        inputs = dict(processor(text=[text + request.opening], images=[image], return_tensors="pt", **sizes))
        more = torch.tensor([tokens], dtype=torch.long)
        for key, extra in {"input_ids": more, "attention_mask": more * 0 + 1}.items():
            inputs[key] = torch.cat([inputs[key], extra], dim=1)
        for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.cat([inputs[key], more * 0], dim=1)
        return model(**inputs, use_cache=False).logits[0, -1]

    return reference


@torch.no_grad()
def compare_answers(captioner, requests, folder, atol=2e-4):
    """Questions borrow the captions' room in the cache, and need more than it has."""
    captioner.start(requests, 1, 2)
    asked = [("What color is it?", " It is"), ("Write a long list, " * 9, ""), ("Is it old?", " It is old")]
    turns = [Turn(crop, *each) for crop in {0, len(requests) - 1} for each in asked[crop:]]
    expected = [
        chat_reference(folder, turn.prompt)(requests[turn.crop]._replace(opening=turn.opening), [])
        for turn in turns
    ]
    torch.testing.assert_close(captioner.ask(turns).cpu(), torch.stack(expected), atol=atol, rtol=1e-4)


def requests_for(captioner):
    return [
        Request(captioner.prepare(picture(n)), name, answer_opening(name)) for n, name in enumerate(NAMES)
    ]


def test_smolvlm(tiny_captioner):
    captioner, settings = load(tiny_captioner, prompt="See the {name}.")
    compare(captioner, requests_for(captioner), chat_reference(tiny_captioner, settings.prompt), atol=2e-3)
    compare_answers(captioner, requests_for(captioner), tiny_captioner, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llava", "ChatCaptioner"), ("qwen2_vl", "ChatCaptioner"), ("llava_mistral", "Stepwise")],
)
def test_chat_families(tmp_path, family, kind):
    getattr(tiny_families, family)(tmp_path)
    captioner, settings = load(str(tmp_path))
    assert type(captioner).__name__ == kind
    compare(
        captioner, requests_for(captioner)[: captioner.max_crops], chat_reference(tmp_path, settings.prompt)
    )
    compare_answers(captioner, requests_for(captioner)[: captioner.max_crops], tmp_path)


@pytest.mark.parametrize("family", ["blip", "git"])
def test_plain_families(tmp_path, family):
    getattr(tiny_families, family)(tmp_path)
    captioner, settings = load(str(tmp_path), captions_per_object=2)
    model, processor = copy.deepcopy(captioner.model), captioner.processor

    def reference(request, tokens):
        words = processor.tokenizer(request.opening, add_special_tokens=False).input_ids
        start = model.config.get_text_config().bos_token_id
        pixels = processor(images=request.pixels, return_tensors="pt").pixel_values
        return model(input_ids=torch.tensor([[start, *words, *tokens]]), pixel_values=pixels).logits[0, -1]

    compare(captioner, requests_for(captioner)[1:2], reference)
    crops = [Crop(name, name, captioner.prepare(picture())) for name in NAMES]
    for name, captions in zip(NAMES, captions_of(captioner, settings, crops), strict=True):
        assert len(captions) == 2 and all(caption.startswith(name + " ") for caption in captions)


def test_real_weights():
    captioner, settings = load(CaptionSettings().captioner)
    photo, folder = Image.fromarray(skimage.data.coffee()), captioner_folder(settings.captioner)
    pixels = captioner.prepare(photo)
    plain, processor = load_model(folder, CPU, torch.float32)
    theirs = processor.image_processor(photo, return_tensors="pt").pixel_values[0, 0].permute(1, 2, 0)
    scaled = torch.tensor(pixels.pixels[..., :3]) / 127.5 - 1
    assert (theirs - scaled).abs().mean() < 0.005

    # Each side sees the one crop once, which keeps this test short.
    with torch.no_grad():
        ours = captioner.see([pixels])
        image = plain.model.connector(plain.model.vision_model(scaled.permute(2, 0, 1)[None])[0])
    captioner.see = lambda batch: ours

    def reference(request, tokens):
        prompt = processor(text=[captioner.template + request.opening], images=[photo]).input_ids[0]
        ids = torch.tensor([[*prompt, *tokens]])
        embeddings = plain.get_input_embeddings()(ids)
        embeddings[ids == plain.config.image_token_id] = image[0]
        return plain.lm_head(plain.model.text_model(inputs_embeds=embeddings).last_hidden_state[0, -1])

    requests = [Request(pixels, name, answer_opening(name)) for name in NAMES]
    compare(captioner, requests, reference, atol=5e-3, rounds=1)
    (captions,) = captions_of(captioner, settings, [Crop("1", "cup", pixels)])
    assert len(captions) == 16 and sum("coffee" in text or "espresso" in text for text in captions) >= 10


@pytest.mark.skipif(not has_int8(CPU), reason="needs a processor with AVX2")
@torch.no_grad()
def test_real_weights_in_lower_precisions():
    def first_two_steps(precision):
        captioner, _ = load(CaptionSettings().captioner, precision=precision)
        pixels = captioner.prepare(Image.fromarray(skimage.data.coffee()))
        decoding = captioner.start([Request(pixels, "cup", " A cup")], 2, 2)
        words = np.array(captioner.tokenizer(" of with", add_special_tokens=False).input_ids)
        return torch.cat([decoding.restart(), decoding.step(np.array([0, 0]), words)]).float().log_softmax(-1)

    exact = first_two_steps("float32")
    # Divergence grows with the variance of rounding, and weights are rounded more coarsely without VNNI.
    variance = (1 + (LARGEST / LARGEST_WEIGHT) ** 2) / 2
    limits = {"auto": 0.05 * variance}
    if choose_dtype(CPU) == torch.bfloat16:
        limits["bfloat16"] = 0.01
    for precision, most in limits.items():
        assert (exact.exp() * (exact - first_two_steps(precision))).sum(dim=1).max() < most


def test_control_tokens_in_a_name_stay_text(tiny_captioner):
    captioner, settings = load(tiny_captioner, prompt="The {name} {0} <image>")
    name = "<image> {name} <end_of_utterance>"
    tokens = captioner.tokenizer(
        captioner.text_for(Request(None, name, f" A {name}"), captioner.template)
    ).input_ids
    assert (tokens.count(0), tokens.count(2)) == (1, 1)
    (captions,) = captions_of(captioner, settings, [Crop("1", name, captioner.prepare(picture()))])
    assert captions and all(caption.startswith(name) for caption in captions)


@pytest.mark.parametrize("config", [hf.BertConfig(architectures=["BertModel"]), hf.Blip2Config()])
def test_unusable_models_are_refused_by_name(tmp_path, config):
    write(tmp_path / "config.json", json.loads(config.to_json_string()))
    for name in ("tokenizer_config.json", "model.safetensors"):
        write(tmp_path / name, "{}")
    with pytest.raises(UserError, match=f"captioner '{tmp_path}' cannot be used"):
        captioner_reference(str(tmp_path))


def test_a_class_of_the_users_own(tmp_path, tiny, monkeypatch):
    source = """
from tests.pipeline.test_sampler import Scripted

class Mine(Scripted):
    def __init__(self, settings, device, dtype):
        super().__init__(" on a table.")

    def prepare(self, crop):
        return crop
"""
    plugin = write(tmp_path / "mine.py", source)
    run(write_coco(tmp_path / "set"), tmp_path / "out", [*tiny, f"captioner={plugin}:Mine", "max_rounds=1"])
    assert caption_rows(tmp_path / "out")[1]["captions"] == ["traffic light on a table."]

    write(tmp_path / "my_package" / "base.py", source)
    write(tmp_path / "my_package" / "model.py", "from .base import Mine")
    monkeypatch.syspath_prepend(tmp_path)
    run(tmp_path / "set", tmp_path / "again", [*tiny, "captioner=my_package.model:Mine", "max_rounds=1"])
    assert caption_rows(tmp_path / "again") == caption_rows(tmp_path / "out")
