import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from skimage import data
from torchvision.ops import FrozenBatchNorm2d

from ovd_corpus.image_encoder import load_image_tower
from ovd_manifests.errors import UserError
from ovd_trainer.data.batches import pad_images
from ovd_trainer.models.parts.backbones import build_backbone
from ovd_trainer.models.parts.resnet import attention_pool, fold_norms
from ovd_trainer.recipe import BackboneSettings
from tests.trainer.samples import load_or_skip


@pytest.mark.parametrize("name", ["test_resnet", "clip-rn50"])
def test_folded_norms_give_the_same_features_and_gradients(small_clip, name):
    torch.manual_seed(0)
    plain = build_backbone(BackboneSettings(name=name))
    for norm in filter(lambda module: isinstance(module, FrozenBatchNorm2d), plain.modules()):
        for buffer in norm.buffers():
            buffer.uniform_(0.5, 1.5)
    folded, images = copy.deepcopy(plain), pad_images([data.chelsea()[:64, :96]])
    fold_norms(folded)
    assert list(folded.state_dict()) == list(plain.state_dict())
    assert sum(type(module) is FrozenBatchNorm2d for module in folded.modules()) <= 1
    maps = [each(images) for each in (folded, plain)]
    torch.testing.assert_close(*maps, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(folded.before_last_stage(images), maps[0][1])
    gradients = [
        torch.autograd.grad(own[-1].mean(), each.body.layer1[0].conv1.weight)
        for own, each in zip(maps, (folded, plain), strict=True)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@torch.no_grad()
def test_clips_tower_and_attention_pool_on_the_published_weights():
    ours = build_backbone(BackboneSettings(name="clip-rn50"))
    load_or_skip(ours)
    fold_norms(ours)
    theirs, picture = load_image_tower("RN50"), data.chelsea()[:224, 100:324]
    pixels = torch.tensor((picture / 255 - theirs.image_mean) / np.array(theirs.image_std)).float()
    found = attention_pool(ours.body.attnpool, ours(pad_images([picture]))[-1])
    torch.testing.assert_close(found, theirs(pixels.permute(2, 0, 1)[None]), rtol=0, atol=1e-4)


def test_backbone_weights_load_from_a_file_only_if_all_fit(tmp_path):
    source, backbone = (build_backbone(BackboneSettings(name="test_resnet")) for _ in range(2))
    weights, path = (
        {key: each.contiguous() for key, each in source.body.state_dict().items()},
        tmp_path / "a.pth",
    )
    larger = {f"backbone.{key}": each for key, each in (weights | {"fc.bias": torch.ones(9)}).items()}
    torch.save({"model": larger | {"lang_encoder.weight": torch.ones(1)}}, path)
    backbone.load_pretrained(str(path))
    torch.testing.assert_close(backbone.body.state_dict(), weights)

    del weights["bn1.bias"]
    save_file(weights | {"extra": torch.ones(1), "bn1.weight": torch.ones(1)}, tmp_path / "b.safetensors")
    torch.save({"model": tmp_path}, path)  # an object, which would have to be unpickled
    for name, message in {
        "b.safetensors": "1 missing, like bn1.bias; 1 unknown, like extra; 1 of another shape",
        "a.pth": "a.pth is not a safetensors or PyTorch file of plain tensors",
        "c.pth": "c.pth is not a file",
    }.items():
        with pytest.raises(UserError, match=message):
            backbone.load_pretrained(str(tmp_path / name))
