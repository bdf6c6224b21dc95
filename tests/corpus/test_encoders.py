import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ovd_corpus.clip_files import clip_folder, same_encoder
from ovd_corpus.image_encoder import ImageEncoder
from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.manifest import ModelRef
from tests.pipeline.helpers import picture


@torch.no_grad()
def reference(model, texts):
    return model.encode_text(open_clip.tokenize(texts), normalize=True).numpy()


@pytest.fixture(scope="module")
def tiny_pair(tiny_clip):
    return TextEncoder.load(tiny_clip, precision="float32"), open_clip.create_model(
        f"local-dir:{tiny_clip}"
    ).eval()


@settings(max_examples=30)
@given(
    st.lists(
        st.lists(st.sampled_from(["a", "cup", "of", "é!", "tea " * 20]), max_size=7).map(" ".join), min_size=1
    )
)
def test_prefix_trees_give_open_clips_result(tiny_pair, texts):
    encoder, model = tiny_pair
    np.testing.assert_allclose(encoder.encode(texts), reference(model, texts), atol=1e-5)


@given(st.lists(st.sampled_from([*"aB1 '.-<>;\\\t\x1bé", "'s", "&amp;", "Ã©", "<end_of_text>"])).map("".join))
def test_remembered_words_give_open_clips_tokens(tiny_pair, text):
    encoder, _ = tiny_pair
    assert encoder.tokens_of(text) == encoder.tokenizer.encode(text)


def test_long_texts_are_counted_and_no_text_is_fine(tiny_clip):
    encoder = TextEncoder.load(tiny_clip)
    encoder.encode(["tea " * 75, "tea " * 76])
    assert (encoder.truncated, encoder.encode([]).shape) == (1, (0, 32))


def test_real_weights():
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{clip_folder('RN50')}")
    texts, image = (
        ["cup of coffee on a saucer.", "cup of tea.", "a bad photo of the wolf."],
        picture(size=(300, 300)),
    )
    expected = reference(model.eval(), texts)
    for precision, least in (("float32", 0.99999), ("bfloat16", 0.999)):
        assert (TextEncoder.load("RN50", precision=precision).encode(texts) * expected).sum(
            axis=1
        ).min() > least
    encoder = ImageEncoder("RN50", precision="float32")
    theirs = model.encode_image(transform(image)[None], normalize=True).detach().numpy()
    assert (encoder.encode([encoder.prepare(image)]) * theirs).sum() > 0.9999


def test_two_revisions_of_one_repository_are_different_encoders():
    assert not same_encoder(ModelRef("RN50", "a" * 40), ModelRef("RN50", "b" * 40))
    assert same_encoder(ModelRef("/here/clip", "a" * 64), ModelRef("/there/clip", "a" * 64))
