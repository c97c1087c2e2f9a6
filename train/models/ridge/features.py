"""The features that a head reads: image statistics, then transformer blocks, shallow to deep."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeGuard, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

# The blocks that are read, in twelfths of the network's depth.
DEPTHS = (3, 5, 7, 9, 11, 12)
SCALES = 4
TILES = 7
TONES = 8
# Second derivatives along the rows, the columns, both diagonals, and both axes at once.
DERIVATIVES = (
    ((0, 0, 0), (1, -2, 1), (0, 0, 0)),
    ((0, 1, 0), (0, -2, 0), (0, 1, 0)),
    ((1, 0, 0), (0, -2, 0), (0, 0, 1)),
    ((0, 0, 1), (0, -2, 0), (1, 0, 0)),
    ((1, -2, 1), (-2, 4, -2), (1, -2, 1)),
)
# Six summaries of each derivative at each scale, seven of colour, and the histogram.
STATISTICS_WIDTH = SCALES * 6 * len(DERIVATIVES) + 7 + TONES


def is_vit(trunk: nn.Module) -> TypeGuard[VisionTransformer]:
    from timm.models import VisionTransformer  # It takes seconds, and `fast` does without it.

    return isinstance(trunk, VisionTransformer)


def block_widths(vit: VisionTransformer) -> list[int]:
    """Return the widths of the blocks that `fused_features` joins."""
    return [STATISTICS_WIDTH, *[vit.embed_dim] * len(_block_indices(vit)), vit.head_hidden_size]


def fused_features(trunk: nn.Module, pixels: Tensor, normalized: Tensor, filters: Tensor) -> Tensor:
    """Map (N, 3, S, S) images to (N, D) fp32 features.

    `pixels` run from 0 to 1, and `normalized` are the same images as the network takes them.
    `filters` are `DERIVATIVES` as (5, 1, 3, 3), on the same device.
    A backbone that is not a ViT gives only its pooled output.
    """
    if not is_vit(vit := trunk):
        return torch.cat([image_statistics(pixels, filters), trunk(normalized).float()], dim=1)
    outputs = vit.forward_intermediates(normalized, _block_indices(vit), output_fmt="NLC")
    last, blocks = cast(tuple[Tensor, list[Tensor]], outputs)
    # Without the norm, a few tokens of very large magnitude would dominate the mean.
    means = [functional.layer_norm(tokens.float(), [vit.embed_dim]).mean(1) for tokens in blocks]
    pooled = vit.forward_head(last, pre_logits=True).float()
    return torch.cat([image_statistics(pixels, filters), *means, pooled], dim=1)


def image_statistics(pixels: Tensor, filters: Tensor) -> Tensor:
    """Measure the detail, colour and exposure of (N, 3, S, S) images from 0 to 1."""
    # Half precision would round away the finest detail.
    with torch.autocast(pixels.device.type, enabled=False):
        pixels = pixels.float().contiguous()  # Channels last would make each step slower.
        red, green, blue = pixels.split(1, dim=1)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        opponents = torch.cat([luma, red - green, (red + green) / 2 - blue], dim=1)
        means = opponents.mean((2, 3), keepdim=True)
        variances = (opponents - means).square().mean((2, 3))  # `var` takes ten times as long.
        count = luma.shape[2] * luma.shape[3]
        saturation = pixels.amax(1, keepdim=True) - pixels.amin(1, keepdim=True)
        tones = torch.arange(TONES, dtype=torch.float32, device=pixels.device).view(1, -1, 1, 1)
        histogram = (luma * (TONES - 1) - tones).abs_().neg_().add_(1).relu_().mean((2, 3))
        pyramid = luma, *(functional.avg_pool2d(luma, 2**scale) for scale in range(1, SCALES))
        return torch.cat(
            [
                *(_detail(scaled, filters) for scaled in pyramid),
                means.flatten(1),
                (variances * (count / (count - 1)) + 1e-4).log(),
                saturation.mean((2, 3)),
                (histogram + 1e-3).sqrt(),
            ],
            dim=1,
        )


def _detail(luma: Tensor, filters: Tensor) -> Tensor:
    """Summarise each derivative over the image, and over its typical, best and worst tile."""
    # A 3x3 convolution as a matrix product. On one channel, conv2d takes twice as long.
    padded, (height, width) = functional.pad(luma, [1] * 4, mode="reflect"), luma.shape[2:]
    shifts = [padded[..., y : y + height, x : x + width] for y in range(3) for x in range(3)]
    response = filters.flatten(1) @ torch.cat(shifts, dim=1).flatten(2)
    response = response.unflatten(2, (height, width)).abs()
    tiles = _log(functional.avg_pool2d(response, luma.shape[-1] // TILES)).flatten(2)
    energy = response.square()
    norms = [
        response.mean((2, 3)),
        energy.mean((2, 3)) ** 0.5,
        energy.square().mean((2, 3)) ** 0.25,
    ]
    return torch.cat([*map(_log, norms), tiles.mean(2), tiles.amax(2), tiles.amin(2)], dim=1)


def _log(amplitude: Tensor) -> Tensor:
    return (amplitude + 1e-3).log()


def _block_indices(vit: VisionTransformer) -> list[int]:
    return sorted({max(len(vit.blocks) * depth // 12 - 1, 0) for depth in DEPTHS})
