"""What one training run adds: a head over the patches, and a second look at the pixels of its best boxes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ovd_trainer.models.base import full_precision
from ovd_trainer.models.owl.crops import crop
from ovd_trainer.models.owl.describer import Describer
from ovd_trainer.models.owl.pretrained import Patches
from ovd_trainer.models.parts.boxes import centres_and_sizes, decode
from ovd_trainer.models.text import Lesson
from ovd_trainer.recipe import OwlSettings

CROP_SIDE = 32
CONTEXT = 1.5  # a crop's side, as a multiple of its box's
SIDE_UNIT = 0.1  # the share of a box by which an output of 1 moves one of its sides
PATCH_DELTAS = (4.0, 4.0)


class ClassTable(nn.Module):
    """A correction to each class's logit. It starts at nothing."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.zeros(classes, width + 1))  # weights, then a bias
        self.shared = nn.Parameter(torch.zeros(1, width + 1))

    def forward(self, hidden: Tensor, classes: Tensor) -> Tensor:
        with full_precision(hidden):
            rows = self.rows[classes] + self.shared
            return F.linear(hidden.float(), rows[:, :-1], rows[:, -1])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, grid: Tensor, inside: Tensor) -> Tensor:
        grid = grid + self.neighbours((grid * inside).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return grid + self.mlp(grid)


class PatchHead(nn.Module):
    """Corrects the pretrained boxes and logits, from each patch's feature and its neighbours'."""

    def __init__(self, feature_width: int, classes: int, settings: OwlSettings) -> None:
        super().__init__()
        width = settings.width
        self.read = nn.Linear(feature_width, width)
        self.drop_channels = nn.Dropout2d(settings.dropout)
        self.read_box = nn.Linear(4, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(settings.blocks))
        self.norm = nn.LayerNorm(width)
        self.classes = ClassTable(classes, width)
        self.deltas = _zero_linear(width, 4)

    def forward(self, patches: Patches, patch_side: int) -> tuple[Tensor, Tensor]:
        """Hidden states [images, patches, width], and boxes."""
        shape = patches.features.shape[:3]
        inside = patches.inside.view(*shape, 1)
        features = self.drop_channels(patches.features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        grid = self.read(features) + self.read_box(_placement(patches, patch_side))
        for block in self.blocks:
            grid = block(grid, inside)
        hidden = self.norm(grid.flatten(1, 2))
        with full_precision(hidden):
            return hidden, decode(self.deltas(hidden.float()), patches.boxes, PATCH_DELTAS)


class Looked(NamedTuple):
    hidden: Tensor  # [images, boxes, width]
    boxes: Tensor


class CropHead(nn.Module):
    """Moves a box's sides to the edges that its crop shows, which a coarse patch cannot place."""

    def __init__(self, classes: int, settings: OwlSettings) -> None:
        super().__init__()
        width = settings.width
        channels = settings.crop_width
        self.early = nn.Sequential(
            *_convolution(3, channels // 2),
            *_convolution(channels // 2, channels, stride=2),
            *_convolution(channels, channels),
            *_convolution(channels, 2 * channels, stride=2),
        )
        self.hint = nn.Linear(width + 2, 2 * channels)
        self.late = nn.Sequential(
            *_convolution(2 * channels, 2 * channels), *_convolution(2 * channels, 2 * channels, stride=2)
        )
        self.summary = nn.Sequential(nn.Linear(2 * channels * (CROP_SIDE // 8) ** 2, width), nn.ReLU())
        self.classes = ClassTable(classes, width)
        self.sides = _zero_linear(width, 4)
        self.to(memory_format=torch.channels_last)

    def forward(self, source: Tensor, boxes: Tensor, patch_hidden: Tensor, turn: int = 0) -> Looked:
        """`turn` is one of the eight ways to flip and transpose the crops."""
        crops = crop(source, boxes, CROP_SIDE, CONTEXT)
        _, sizes = centres_and_sizes(boxes)
        scale = (sizes.clamp(min=1) / 100).log()
        sides = [0, 1, 2, 3]  # which output moves the left, top, right and bottom side
        if turn & 1:
            crops = crops.flip(3)
            sides = [2, 1, 0, 3]
        if turn & 2:
            crops = crops.flip(2)
            sides = [sides[0], sides[3], sides[2], sides[1]]
        if turn & 4:
            crops = crops.mT
            scale = scale.flip(-1)
            sides = [side ^ 1 for side in sides]
        if self.training:
            crops = crops * (1 + 0.15 * torch.randn_like(crops[:, :, :1, :1])) + 0.15 * torch.randn_like(
                crops[:, :, :1, :1]
            )
        hint = self.hint(torch.cat([patch_hidden, scale], dim=-1)).flatten(0, 1)
        maps = self.late(
            self.early(crops.contiguous(memory_format=torch.channels_last)) + hint[..., None, None]
        )
        hidden = self.summary(maps.permute(0, 2, 3, 1).flatten(1)).unflatten(0, boxes.shape[:2])
        with full_precision(hidden):
            outwards = (SIDE_UNIT * self.sides(hidden.float())[..., sides]).clamp(min=-0.45)
            return Looked(hidden, boxes + outwards * torch.cat([-sizes, sizes], dim=-1))


class Expert(nn.Module):
    def __init__(self, lesson: Lesson, feature_width: int, settings: OwlSettings) -> None:
        super().__init__()
        rows = max(lesson.classes.values()) + 1
        self.patch_head = PatchHead(feature_width, rows, settings)
        self.crop_head = CropHead(rows, settings)
        self.describer = Describer(feature_width, len(lesson.words)) if lesson.words else None

    @torch.no_grad()
    def follow(self, earlier: "Expert", its_lesson: Lesson, lesson: Lesson) -> None:
        """Start from what an earlier expert knows about boxes, and about the classes that both have."""
        for own, its in ((self.patch_head, earlier.patch_head), (self.crop_head, earlier.crop_head)):
            weights = {
                name: each for name, each in its.state_dict().items() if not name.startswith("classes.")
            }
            own.load_state_dict(weights, strict=False)
            for name in lesson.classes.keys() & its_lesson.classes.keys():
                learnt = its.classes.rows[its_lesson.classes[name]] + its.classes.shared[0]
                own.classes.rows[lesson.classes[name]] = learnt


def _placement(patches: Patches, patch_side: int) -> Tensor:
    """[images, rows, columns, 4]: where each patch's box lies from that patch, and how large it is."""
    _, rows, columns, _ = patches.features.shape
    centres, sizes = centres_and_sizes(patches.boxes.detach().unflatten(1, (rows, columns)) / patch_side)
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
