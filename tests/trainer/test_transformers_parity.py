"""The forward pass against transformers', on shared weights."""

import re

import numpy as np
import pytest
import torch
import transformers as hf
from skimage import data

from ovd_manifests.hub import model_folder
from ovd_trainer.data.batches import pad_images
from ovd_trainer.models import build_model
from ovd_trainer.models.parts.backbones import build_backbone, inside_mask
from ovd_trainer.recipe import BackboneSettings
from tests.trainer.samples import WIDTH, load_or_skip, tiny_recipe

NAMES = [  # ours, then theirs
    (r"^necks", "model.input_proj"),
    (r"^level_embeddings", "model.level_embed"),
    (r"^(en|de)coder", r"model.\1coder.layers"),
    (r"cross\.attention_norm", "encoder_attn_layer_norm"),
    (r"cross\.attention", "encoder_attn"),
    (r"cross\.", ""),
    (r"self_attention\.values", "self_attn.v_proj"),
    (r"self_attention\.output", "self_attn.o_proj"),
    (r"self_attention", "self_attn"),
    (r"attention_norm|self_norm", "self_attn_layer_norm"),
    (r"\.attention\.", ".self_attn."),
    (r"\.offsets", ".sampling_offsets"),
    (r"\.weights", ".attention_weights"),
    (r"\.(value|output)s?\.", r".\1_proj."),
    (r"mlp_norm", "final_layer_norm"),
    (r"mlp\.0", "mlp.fc1"),
    (r"mlp\.3", "mlp.fc2"),
    (r"proposal_features\.0", "model.enc_output"),
    (r"proposal_features\.1", "model.enc_output_norm"),
    (r"query_features\.0", "model.pos_trans"),
    (r"query_features\.1", "model.pos_trans_norm"),
    (r"proposal_boxes", "box_heads.2"),
    (r"box_heads\.(\d)\.(\d)", lambda found: f"bbox_embed.{found[1]}.layers.{int(found[2]) // 2}"),
    (r"text_heads", "class_embed"),
    (r"objectness", "class_embed.2"),
]


def as_transformers(ours):
    """Their detector on our backbone, with all our other weights."""
    settings = ours.settings
    config = hf.DeformableDetrConfig(
        backbone_config=hf.ResNetConfig(
            hidden_sizes=ours.backbone.channels, depths=[1] * 3, out_indices=[1, 2, 3]
        ),
        d_model=settings.width,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        two_stage=True,
        with_box_refine=True,
        two_stage_num_proposals=settings.queries,
        num_labels=WIDTH,
    )
    theirs, weights = hf.DeformableDetrForObjectDetection(config).eval(), {}
    # Their layers share one head unless it is built anew.
    heads = [type(theirs.bbox_embed[0])(settings.width, settings.width, 4, 3) for _ in range(3)]
    theirs.bbox_embed = theirs.model.decoder.bbox_embed = torch.nn.ModuleList(heads)
    heads = [torch.nn.Linear(settings.width, outputs) for outputs in (WIDTH, WIDTH, 1)]
    theirs.class_embed = theirs.model.decoder.class_embed = torch.nn.ModuleList(heads)
    theirs.model.backbone.model = ours.backbone.body
    for key, value in ours.state_dict().items():
        for pattern, replacement in NAMES:
            key = re.sub(pattern, replacement, key)
        if "queries_and_keys" in key:
            weights |= {
                key.replace("queries_and_keys", f"{n}_proj"): v
                for n, v in zip("qk", value.chunk(2), strict=True)
            }
        elif not key.startswith("backbone"):
            weights[key] = value
    missing, unexpected = theirs.load_state_dict(weights, strict=False)
    assert not unexpected
    assert all(re.match(r"model\.(backbone|decoder\.(bbox|class)_embed)", key) for key in missing)
    return theirs


@torch.no_grad()
def test_the_detector_on_a_padded_batch():
    torch.manual_seed(0)
    ours = build_model(tiny_recipe("model.width=64", "model.encoder_layers=2"), WIDTH).eval()
    for name, parameter in ours.named_parameters():
        if not name.startswith("backbone"):
            parameter += 0.05 * torch.randn_like(parameter)
    # Their padding may propose. Make it score low, as it learns to.
    ours.proposal_features[0].bias.copy_(-0.01 * ours.objectness.weight[0])
    images = pad_images([data.astronaut()[:160, :150], data.coffee()[:101, :215]])
    mask = inside_mask(images.sizes, *images.pixels.shape[1:3])
    expected = as_transformers(ours)(ours.backbone.normalise(images), mask.long())

    proposals, states, boxes = ours.predict(images)
    usable = expected.enc_outputs_coord_logits.isfinite().all(dim=-1)
    assert torch.equal(usable, proposals.logits[0, ..., 0] > -30) and not usable.all()
    for found, wanted in [
        (proposals.logits[0][usable], expected.enc_outputs_class[usable]),
        (proposals.boxes[0][usable], expected.enc_outputs_coord_logits.sigmoid()[usable]),
        (torch.stack(states, dim=1), expected.intermediate_hidden_states),
        (boxes[-1], expected.pred_boxes),
        (ours.text_heads[-1](states[-1]), expected.logits),
    ]:
        torch.testing.assert_close(found, wanted, rtol=0, atol=2e-4)


def pretrained(name):
    backbone = build_backbone(BackboneSettings(name=name)).eval()
    load_or_skip(backbone)
    return backbone, model_folder(
        backbone.repository, ["config.json"], lambda folder: (folder / "config.json").exists()
    )


@torch.no_grad()
def test_swin_on_its_published_weights():
    ours, folder = pretrained("swin-t")
    theirs = hf.SwinBackbone.from_pretrained(folder, out_indices=[2, 3, 4]).eval()
    images = pad_images([data.chelsea()[:96, :256]])
    for found, wanted in zip(ours(images), theirs(ours.normalise(images)).feature_maps, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=2e-4)


@torch.no_grad()
def test_resnet_on_its_published_weights():
    import timm

    ours, folder = pretrained("resnet18.a1_in1k")
    theirs = timm.create_model("resnet18.a1_in1k", checkpoint_path=folder / "model.safetensors").eval()
    picture, config = data.chelsea()[:96, :128], theirs.pretrained_cfg
    pixels = torch.from_numpy((picture / 255 - config["mean"]) / np.array(config["std"])).permute(2, 0, 1)
    wanted = theirs.forward_features(pixels[None].float())
    torch.testing.assert_close(ours(pad_images([picture]))[-1], wanted, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("name", "millions"), [("swin-t", 27.5), ("swin-b", 86.7), ("swin-l", 195.0)])
def test_swin_sizes(name, millions):
    with torch.device("meta"):
        model = build_backbone(BackboneSettings(name=name))
    assert sum(each.numel() for each in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)
