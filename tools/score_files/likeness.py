"""Compares two photos place by place and in colour, which their signatures cannot do."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.shards.copies.signatures import signature

Thumbnail = NDArray[np.uint8]  # (THUMBNAIL_BYTES,): YUV 4:2:0.
Pixels = NDArray[np.float32]  # (SIDE, SIDE, 3): RGB.

SIDE = 32
THUMBNAIL_BYTES = SIDE * SIDE * 3 // 2
BLUR = 0.8  # In pixels. It hides what is left of an offset after alignment.
SEARCH = 5  # The largest offset that alignment starts from, in pixels.
MOST_GAIN = 1.3  # One stop of exposure brightens sRGB by 1.37.
# From RGB to brightness and two differences of colour.
OPPONENTS = np.array([[0.3, 0.59, 0.11], [1, -1, 0], [0.5, 0.5, -1]], np.float32)


class Tolerance(NamedTuple):
    """How far things may move, in pixels, and the local differences that may remain, out of 255."""

    reach: int
    brightness: float
    colour: float


STILL = Tolerance(1, 20, 14)
MOVING = Tolerance(4, 25, 18)
# With no capture time to go by: a copy that was saved again, and one with a colourless watermark.
RESAVED, MARKED = Tolerance(1, 6, 9), Tolerance(1, 20, 2)
COLOUR_NOISE = 7  # What heavy compression does to colour.


def signature_and_thumbnail(pixels: NDArray[np.uint8]) -> bytes:
    """The signature of RGB pixels, followed by their thumbnail."""
    import cv2  # Here, so that commands which read no image do not wait for it.

    sampled = cv2.resize(pixels, (8 * SIDE, 8 * SIDE))
    small = cv2.resize(sampled, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    # The conversion takes the colour of one pixel in four, so each gets that of its block.
    grey = cv2.cvtColor(small, cv2.COLOR_RGB2YUV_I420)[:SIDE]
    blocks = cv2.resize(small, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    colour = cv2.cvtColor(blocks.repeat(2, 0).repeat(2, 1), cv2.COLOR_RGB2YUV_I420)[SIDE:]
    return signature(pixels) + grey.tobytes() + colour.tobytes()


class Overlay:
    """Two thumbnails, of which the second is aligned with the first and given its brightness."""

    def __init__(self, first: Thumbnail, second: Thumbnail) -> None:
        import cv2

        one, other = _pixels(first), _pixels(second)
        warp = _alignment(one @ OPPONENTS[0], other @ OPPONENTS[0])
        # How far the middle of the frame has moved, in widths and heights.
        self.offset = (warp @ [SIDE / 2, SIDE / 2, 1]) / SIDE - 0.5
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        other[:] = cv2.warpAffine(other, warp, (SIDE, SIDE), None, flags, cv2.BORDER_REPLICATE)
        covered = cv2.warpAffine(np.ones_like(one[..., 0]), warp, (SIDE, SIDE), None, flags)
        self._shared = covered > 0.99
        levels = [1 + float((p @ OPPONENTS[0])[self._shared].sum()) for p in (one, other)]
        darker, brighter = (one, other) if levels[0] < levels[1] else (other, one)
        self._gain = max(levels) / min(levels)
        self._pair = [p @ OPPONENTS.T for p in ((darker * self._gain).clip(max=255), brighter)]

    def agrees(self, *tolerances: Tolerance) -> bool:
        """Whether the two are alike within any of the tolerances."""
        if self._gain > MOST_GAIN or self._shared.mean() < 0.5:
            return False
        # Movement changes brightness too. Where only colour has changed, the subject is another.
        (brightness, _), (_, colour) = self._differences(reach=0), self._differences(reach=1)
        if colour > brightness + COLOUR_NOISE:
            return False
        return any(
            (self._differences(t.reach) <= (t.brightness, t.colour)).all() for t in tolerances
        )

    def _differences(self, reach: int) -> NDArray[np.float32]:
        """How far any part is from its like within `reach` in the other: brightness, and colour."""
        import cv2

        window = np.ones((2 * reach + 1,) * 2, np.uint8)
        excess = np.zeros_like(self._pair[0])
        for one, other in self._pair, self._pair[::-1]:
            above, below = one - cv2.dilate(other, window), cv2.erode(other, window) - one
            excess = np.maximum(excess, np.maximum(above, below))
        worst = cv2.blur(excess * self._shared[..., None], (3, 3)).max(axis=(0, 1))
        return np.array([worst[0], worst[1:].max()])


def _pixels(thumbnail: Thumbnail) -> Pixels:
    import cv2

    rgb = cv2.cvtColor(thumbnail.reshape(-1, SIDE), cv2.COLOR_YUV2RGB_I420)
    return np.asarray(cv2.GaussianBlur(rgb.astype(np.float32), (0, 0), BLUR), np.float32)


def _alignment(first: Pixels, second: Pixels) -> NDArray[np.float32]:
    """The (2, 3) affine map from places in one grey image to the same places in another."""
    import cv2

    fits = cv2.matchTemplate(second, first[SEARCH:-SEARCH, SEARCH:-SEARCH], cv2.TM_CCOEFF_NORMED)
    warp = np.eye(2, 3, dtype=np.float32)
    warp[:, 2] = np.subtract(cv2.minMaxLoc(fits)[3], SEARCH)
    until = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-4
    with suppress(cv2.error):  # It does not converge on unlike photos.
        warp[:] = cv2.findTransformECC(first, second, warp.copy(), cv2.MOTION_AFFINE, until)[1]
    return warp
