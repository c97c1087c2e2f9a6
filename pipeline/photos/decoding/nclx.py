"""Converts to sRGB from the colour space that nclx tags name by the codes of ITU-T H.273."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]

SRGB, GAMMA_22, GAMMA_28, LINEAR, PQ, CINEMA, HLG = 1, 4, 5, 8, 16, 17, 18
GAMMAS = {GAMMA_22: 2.2, GAMMA_28: 2.8, LINEAR: 1.0, CINEMA: 2.6}
# The x and y of red, green and blue.
PRIMARIES = {
    SRGB: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060)),  # BT.601, 625 lines
    6: ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070)),  # BT.601, 525 lines
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    11: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # DCI-P3
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
D65 = (0.3127, 0.3290)
# BT.2408 puts diffuse white at 203 nits. BT.2100 gives HLG this gamma on a 1,000-nit display.
WHITE_NITS, PQ_NITS, HLG_NITS, HLG_GAMMA = 203, 10_000, 1_000, 1.2
KNEE = 0.7  # The share of white above which highlights are compressed.
PEAK_PERCENTILE, PEAK_STEP = 99.9, 4
BAND_ROWS = 64
LEVELS = 2**16


class Tags(NamedTuple):
    """The H.273 codes of an image's colour primaries and transfer curve."""

    primaries: int
    transfer: int

    @classmethod
    def of(cls, nclx: Mapping[str, int] | None, profile: bytes | None) -> Self | None:
        """The tags to convert from, if any. An ICC profile takes precedence, except for HDR."""
        if not nclx:
            return None
        primaries, transfer = nclx["color_primaries"], nclx["transfer_characteristics"]
        tags = cls(primaries if primaries in PRIMARIES else SRGB, transfer)
        is_srgb = tags.primaries == SRGB and transfer not in GAMMAS
        return tags if tags.is_hdr or not (profile or is_srgb) else None

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)


def convert(pixels: Pixels, tags: Tags) -> NDArray[np.uint8]:
    """HxWx3 of 8 or 16 bits to 8-bit sRGB, a band at a time to spare memory."""
    linearize = _linearizer(tags, np.iinfo(pixels.dtype).max + 1)
    peak = 1.0
    if tags.is_hdr:
        sample = _brightest(linearize(pixels[::PEAK_STEP, ::PEAK_STEP]))
        peak = float(np.percentile(sample, PEAK_PERCENTILE))
    converted = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), BAND_ROWS):
        light = linearize(pixels[top : top + BAND_ROWS])
        if peak > 1:
            light = _tone_map(light, peak)
        levels = (light.clip(0, 1) * (LEVELS - 1) + 0.5).astype(np.uint16)
        converted[top : top + BAND_ROWS] = _srgb_table()[levels]
    return converted


def _linearizer(tags: Tags, levels: int) -> Callable[[Pixels], Pixels]:
    """A function from code values to linear sRGB, in which diffuse white is 1."""
    table = _to_light(np.linspace(0, 1, levels), tags.transfer).astype(np.float32)
    to_xyz = _to_xyz(tags.primaries)
    matrix = np.linalg.solve(_to_xyz(SRGB), to_xyz).T.astype(np.float32)
    luminance = to_xyz[1, :, None].astype(np.float32)

    def linearize(pixels: Pixels) -> Pixels:
        light = table[pixels]
        if tags.transfer == HLG:
            light *= HLG_NITS / WHITE_NITS * (light @ luminance) ** (HLG_GAMMA - 1)
        return light @ matrix

    return linearize


def _to_light(signal: Pixels, transfer: int) -> Pixels:
    """The curves of BT.2100. The BT.709 family takes sRGB's curve, as in browsers."""
    if transfer == PQ:
        power = signal ** (32 / 2523)
        ratio = (power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)
        return PQ_NITS / WHITE_NITS * ratio ** (8192 / 1305)
    if transfer == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    if transfer in GAMMAS:
        return signal ** GAMMAS[transfer]
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: int) -> Pixels:
    *colours, white = ([x / y, 1, (1 - x - y) / y] for x, y in (*PRIMARIES[primaries], D65))
    columns = np.transpose(colours)
    return columns * np.linalg.solve(columns, white)


def _tone_map(light: Pixels, peak: float) -> Pixels:
    """Reinhard's curve above the knee takes the peak to white. It keeps each pixel's hue."""
    brightest = np.maximum(_brightest(light), KNEE)
    over, top = (brightest - KNEE) / (1 - KNEE), (peak - KNEE) / (1 - KNEE)
    mapped = KNEE + (1 - KNEE) * over * (1 + over / top**2) / (1 + over)
    return light * (mapped / brightest)[..., None]


def _brightest(light: Pixels) -> Pixels:
    return np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2])


@cache
def _srgb_table() -> NDArray[np.uint8]:
    halfway = _to_light((np.arange(255) + 0.5) / 255, SRGB)
    return np.searchsorted(halfway, np.linspace(0, 1, LEVELS)).astype(np.uint8)
