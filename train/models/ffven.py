"""FF-VEN, and the ablations that take its filter or its fusion away."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.runtime.weights import Origin
from foveal.train.models.base import CROPS, Columns, Model, Phase
from foveal.train.models.vgg_alexnet import Trunk, check_input_size, standardize_each
from foveal.train.settings import Settings

GRID, STRIDE = 7, 32  # The side of the last map at 224 px, and the pixels in each of its cells.
DEFAULT_TAP = 3


def _on_grid(maps: Tensor) -> Tensor:
    """Max-pool square maps to GRID cells a side. Adaptive pooling would not export to ONNX."""
    side = int(maps.shape[-1])
    stride = side // GRID
    return maps if side == GRID else functional.max_pool2d(maps, side - (GRID - 1) * stride, stride)


class Vgg16(Model):
    """One VGG16 for every column, and its deep features into a linear head."""

    columns: Columns = (("resized",),)
    default_backbone = "vgg16"
    can_replay = True

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__(settings, outputs)
        check_input_size(settings, GRID * STRIDE)
        self.trunk = Trunk(self.backbone)
        self.dropout = nn.Dropout(0)
        self.head = nn.Linear(len(self.columns) * self.trunk.widths[-1] * GRID**2, outputs)

    def load_pretrained(self) -> list[Origin]:
        return self.trunk.load_pretrained()

    def phases(self) -> list[Phase]:
        return [Phase("all", 10, "sgd", lr=1e-3, weight_decay=2e-4, unfrozen=[self.trunk])]

    def encode(self, column: int, images: Tensor) -> Tensor:
        return standardize_each(_on_grid(self.trunk(images)[-1]))

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return super().forward([self.dropout(column) for column in features])


class VeCnn(Vgg16):
    """VGG16 on the enhanced view: FF-VEN without its fusion."""

    columns = (("enhanced",),)


class RandomVgg16(Vgg16):
    """VGG16 on the whole photo and on a random crop."""

    columns = (("resized",), CROPS)


class SaliencyVgg16(Vgg16):
    """VGG16 on the whole photo, plain and weighted by its saliency map."""

    columns = (("resized",), ("resized*spectral",))


class Fusion(nn.Module):
    """Weighs the shallow and the deep features by two gates that look at both."""

    def __init__(self, widths: list[int], outputs: int) -> None:
        super().__init__()
        self.widths = widths
        self.gates = nn.Linear(sum(widths), len(widths))
        self.output = nn.Linear(sum(widths) * GRID**2, outputs)

    def forward(self, features: Tensor) -> Tensor:
        maps = features.unflatten(1, (-1, GRID**2))
        gates = self.gates(maps.mean(dim=2)).sigmoid()[..., None].split(1, dim=1)
        branches = maps.split(self.widths, dim=1)
        gated = [gate * branch for gate, branch in zip(gates, branches, strict=True)]
        return self.output(torch.cat(gated, dim=1).flatten(1))


class Sdff(Vgg16):
    """Fuses the last block's features with those of the block that `tap` names."""

    options = ("tap",)

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__(settings, outputs)
        self.tap = settings.tap or DEFAULT_TAP
        self.head = Fusion([self.trunk.widths[self.tap - 1], self.trunk.widths[-1]], outputs)

    @classmethod
    def resolve(cls, settings: Settings) -> Settings:
        return replace(super().resolve(settings), tap=settings.tap or DEFAULT_TAP)

    def encode(self, column: int, images: Tensor) -> Tensor:
        maps = self.trunk(images)
        shallow, deep = _on_grid(maps[self.tap - 1]), _on_grid(maps[-1])
        return torch.cat([standardize_each(shallow), standardize_each(deep)], dim=1)


class FfVen(Sdff):
    """Shallow and deep feature fusion, on the enhanced view."""

    columns = (("enhanced",),)
