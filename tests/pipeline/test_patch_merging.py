"""Merged patches against the plain tower."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Idefics3VisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3Encoder

from ovd_pipeline.captioning.patch_merging import FEWEST, encode_merging, patch_counts
from ovd_pipeline.captioning.settings import CaptionSettings


@pytest.mark.parametrize("counts", [{}, {0: 48}, {0: 40, 1: 24}])
@torch.no_grad()
def test_merging_equal_patches_changes_nothing(counts):
    torch.manual_seed(0)
    config = Idefics3VisionConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=2
    )
    config._attn_implementation = "sdpa"
    encoder = Idefics3Encoder(config).eval()
    states = torch.randn(3, 32).repeat_interleave(torch.tensor([8, 16, 40]), dim=0)  # three bands of 8 x 8
    expected = encoder(inputs_embeds=states[None]).last_hidden_state[0]
    torch.testing.assert_close(encode_merging(encoder.layers, states, counts), expected, atol=1e-4, rtol=1e-4)


@settings(derandomize=True)
@given(st.floats(0, 4))
def test_a_crop_keeps_its_share_and_no_layer_merges_over_half(scale):
    counts = [1024, *patch_counts(1024, scale).values()]
    assert counts[-1] >= 1024 * min(1, max(FEWEST, scale)) - 1e-6
    assert all(before / 2 <= after < before for before, after in pairwise(counts))


def test_captions_keep_every_patch_unless_asked_otherwise():
    assert not CaptionSettings().merge_patches
    assert CaptionSettings(captions_per_object=0).merge_patches
    assert CaptionSettings(merge_patches=True).merge_patches
