"""What one training run adds: a head over the patches, and a second look at the pixels of its best boxes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ovd_trainer.models.base import full_precision
from ovd_trainer.models.owl.crops import crop
from ovd_trainer.models.owl.describer import Describer
from ovd_trainer.models.owl.pretrained import Patches
from ovd_trainer.models.parts.boxes import centres_and_sizes, decode
from ovd_trainer.models.text import Lesson

OWN_RATE = 0.3  # a class's own weights learn more slowly than those that all classes share
TRUST_RATE = 10.0  # and the trust in the pretrained logits learns faster
DOUBTFUL = -4.0  # the pretrained logit of a patch that may or may not show something
DROPOUT = 0.1  # of the features' channels
PATCH_DELTAS = (4.0, 4.0)
CROP_SIDE = 32
CROP_CHANNELS = 64
CONTEXT = 1.5  # a crop's side, as a multiple of its box's
SIDE_UNIT = 0.1  # the share of a box by which an output of 1 moves one of its sides


class ClassTable(nn.Module):
    """A row of numbers for each class, all zero at first."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.own = nn.Embedding.from_pretrained(torch.zeros(classes, width), freeze=False)
        self.shared = nn.Parameter(torch.zeros(width))

    def forward(self, classes: Tensor) -> Tensor:
        return OWN_RATE * self.own(classes) + self.shared


class Correction(nn.Module):
    """Rescales and shifts each class's logits. At first it changes nothing."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.table = ClassTable(classes, width + 2)

    def forward(self, logits: Tensor, hidden: Tensor, classes: Tensor) -> Tensor:
        """float32 [..., queries], for logits of that shape and hidden states [..., width]."""
        with full_precision(hidden):
            rows = self.table(classes)
            bias = rows[:, 0]
            trust = TRUST_RATE * rows[:, 1]  # falls for a name that means nothing to the model, such as "RBC"
            return logits + trust * (logits - DOUBTFUL) + hidden.float() @ rows[:, 2:].T + bias


class PatchHead(nn.Module):
    """Corrects the pretrained boxes and logits, from each patch's feature and its neighbours'."""

    def __init__(self, feature_width: int, classes: int, width: int) -> None:
        super().__init__()
        self.drop_channels = nn.Dropout2d(DROPOUT)
        self.read_feature = nn.Linear(feature_width, width)
        self.read_guess = nn.Linear(5, width)
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.norm = nn.LayerNorm(width)
        self.correct = Correction(classes, width)
        self.deltas = _zero_linear(width, 4)

    def forward(self, patches: Patches, best_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Hidden states [images, patches, width], and boxes. `best_logits` are the pretrained model's."""
        shape = patches.features.shape[:3]
        features = self.drop_channels(patches.features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        confidence = (best_logits.clamp(min=2 * DOUBTFUL) - DOUBTFUL).view(*shape, 1) / 2
        guess = torch.cat([_placement(patches), confidence], dim=-1)
        grid = (self.read_feature(features) + self.read_guess(guess)) * patches.inside.view(*shape, 1)
        grid = grid + self.neighbours(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        hidden = self.norm(grid + self.mlp(grid)).flatten(1, 2)
        with full_precision(hidden):
            return hidden, decode(self.deltas(hidden.float()), patches.boxes, PATCH_DELTAS)


class Looked(NamedTuple):
    hidden: Tensor  # [images, boxes, width]
    boxes: Tensor


class CropHead(nn.Module):
    """Moves a box's sides to the edges that its crop shows, which a coarse patch cannot place."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.early = nn.Sequential(
            nn.Conv2d(3, CROP_CHANNELS // 2, 4, stride=2, padding=1),
            nn.ReLU(inplace=True),
            *_convolution(CROP_CHANNELS // 2, CROP_CHANNELS, stride=2),
        )
        self.read_size = nn.Linear(2, CROP_CHANNELS)
        self.late = nn.Sequential(
            *_convolution(CROP_CHANNELS, CROP_CHANNELS), *_convolution(CROP_CHANNELS, CROP_CHANNELS, stride=2)
        )
        self.summary = nn.Sequential(nn.Linear(CROP_CHANNELS * (CROP_SIDE // 8) ** 2, width), nn.ReLU())
        self.correct = Correction(classes, width)
        self.sides = _zero_linear(width, 4)
        self.to(memory_format=torch.channels_last)

    def forward(self, source: Tensor, boxes: Tensor) -> Looked:
        crops = crop(source, boxes, CROP_SIDE, CONTEXT).contiguous(memory_format=torch.channels_last)
        _, sizes = centres_and_sizes(boxes)
        size = self.read_size((sizes.clamp(min=1) / 100).log()).flatten(0, 1)
        maps = self.late(self.early(crops) + size[..., None, None])
        hidden = self.summary(maps.permute(0, 2, 3, 1).flatten(1)).unflatten(0, boxes.shape[:2])
        with full_precision(hidden):
            hidden = hidden.float()
            outwards = (SIDE_UNIT * self.sides(hidden)).clamp(min=-0.45)  # opposite sides must not cross
            return Looked(hidden, boxes + outwards * torch.cat([-sizes, sizes], dim=-1))


class Expert(nn.Module):
    commonest: Tensor  # the texts of the lesson's commonest classes

    def __init__(self, lesson: Lesson, commonest: Tensor, feature_width: int, width: int) -> None:
        super().__init__()
        rows = max(lesson.classes.values()) + 1
        self.register_buffer("commonest", commonest, persistent=False)
        self.patch_head = PatchHead(feature_width, rows, width)
        self.crop_head = CropHead(rows, width)
        shares = [word.share for word in lesson.words]
        self.describer = Describer(feature_width, shares) if shares else None

    @torch.no_grad()
    def follow(self, earlier: "Expert", its_lesson: Lesson, lesson: Lesson) -> None:
        """Start from what an earlier expert knows about boxes, and about the classes that both have."""
        for own, its in ((self.patch_head, earlier.patch_head), (self.crop_head, earlier.crop_head)):
            weights = {name: each for name, each in its.state_dict().items() if "correct." not in name}
            own.load_state_dict(weights, strict=False)
            for name in lesson.classes.keys() & its_lesson.classes.keys():
                learnt = its.correct.table(torch.tensor(its_lesson.classes[name]))
                own.correct.table.own.weight[lesson.classes[name]] = learnt / OWN_RATE


def _placement(patches: Patches) -> Tensor:
    """[images, rows, columns, 4]: where each patch's box lies from that patch, and how large it is."""
    _, rows, columns, _ = patches.features.shape
    in_patches = patches.boxes.detach() / patches.sizes.repeat(1, 2)[:, None]
    centres, sizes = centres_and_sizes(in_patches.unflatten(1, (rows, columns)))
    steps = [torch.arange(count, device=centres.device) + 0.5 for count in (columns, rows)]
    own = torch.stack(torch.meshgrid(*steps, indexing="xy"), dim=-1)
    return torch.cat([(centres - own).clamp(-3, 3), sizes.clamp(min=0.05).log()], dim=-1)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    nn.init.kaiming_normal_(convolution.weight)
    return convolution, nn.ReLU(inplace=True)


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear
