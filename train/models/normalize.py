"""The first layer of every pretrained backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from foveal.runtime.weights import IMAGENET_MEAN, IMAGENET_STD


class Normalize(nn.Module):
    """(N, H, W, 3) uint8 -> (N, 3, H, W) float, normalized as in the backbone's pretraining."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, images: Tensor) -> Tensor:
        return ((images.float() - self.mean) / self.std).permute(0, 3, 1, 2)
