"""Pillow's Lanczos resize, for a whole canvas in two matrix products."""

import PIL
import torch
from torch import Tensor

from foveal.pipeline.ops.canvas import Canvas

LOBES = 3
# Pillow's weights are whole multiples of this. Sums of them are exact in fp64, as in Pillow.
WEIGHT_STEP = 2.0**-22
# From version 13, Pillow starts with the height if that shrinks by over twice as many pixels as
# the width. The order of the passes moves some pixels by several levels.
TALL_GOES_DOWN_FIRST = int(PIL.__version__.split(".")[0]) >= 13


def lanczos(canvas: Canvas, side: int, *, square: bool = False) -> Tensor:
    """Resize each picture to (N, side, side, C) uint8; with `square`, centred on black first."""
    _, height, width, _ = canvas.pixels.shape
    spans_down, spans_across = canvas.heights, canvas.widths
    if square:
        spans_down = spans_across = torch.maximum(canvas.heights, canvas.widths)
    longest = max(height, width)
    across = _weights(canvas.widths, spans_across, side, longest)[..., :width]
    down = _weights(canvas.heights, spans_down, side, longest)[..., :height]

    planes = canvas.pixels.permute(0, 3, 1, 2).to(
        torch.float64, memory_format=torch.contiguous_format
    )
    resized = _resample(_resample(planes, across).mT, down).mT
    if TALL_GOES_DOWN_FIRST and not square:
        is_tall = canvas.heights - side > 2 * (canvas.widths - side).clamp(min=0)
        down_first = _resample(_resample(planes.mT, down).mT, across)
        resized = torch.where(is_tall.view(-1, 1, 1, 1), down_first, resized)
    return resized.permute(0, 2, 3, 1).to(torch.uint8).contiguous()


def _resample(planes: Tensor, weights: Tensor) -> Tensor:
    """One pass along the last axis, rounded to 8-bit levels."""
    return (planes @ weights.mT[:, None]).add_(0.5).floor_().clamp_(0, 255)


def _weights(lengths: Tensor, spans: Tensor, side: int, longest: int) -> Tensor:
    """(N, side, longest): each source pixel's weight, for pictures centred in `spans` pixels."""
    spans, margins = spans.view(-1, 1, 1), ((spans - lengths) // 2).view(-1, 1, 1)
    sources = torch.arange(longest, device=spans.device)
    scales = spans.double() / side
    centres = (torch.arange(side, device=spans.device).view(-1, 1) + 0.5) * scales
    distances = (sources + 0.5 - centres) / scales.clamp(min=1)
    weights = distances.sinc() * (distances / LOBES).sinc()
    weights *= (distances.abs() < LOBES) & (sources < spans)
    weights = (weights / weights.sum(dim=2, keepdim=True) / WEIGHT_STEP).round() * WEIGHT_STEP
    # Whatever wraps around meets the canvas's zeros.
    return weights.gather(2, ((sources + margins) % longest).expand_as(weights))
