"""Finds the subject of a burst, and measures how sharp each frame shows it at full resolution."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.pipeline.photos.decoding import Rejected, open_image, to_srgb
from foveal.pipeline.photos.decoding.colour import COLOUR_TAGS
from foveal.runtime.threads import core_count, map_ahead

WHOLE = 2**16  # A working size at which no photo is reduced.
SMALL = 320  # The longer side of the copy in which the subject is found and followed.
SUBJECT = 0.2  # The side of a subject that is no face, as a share of the shorter side.
CENTRE = 0.25  # How far subjects tend to lie from the centre, as a share of each side.
FACE_VOTES = 6  # Fewer let foliage pass for a face.
GRAIN = 1.5  # In pixels. Anything finer is mostly noise and compression.
BLOCKS = 16  # Along each side of the subject.
LEAST_DETAIL = 0.002  # So that subjects with no detail tie.

Pixels = NDArray[Any]
_decoders = DecoderPool()


class Subject(NamedTuple):
    spot: tuple[float, float]  # Its middle, as shares of the upright frame's width and height.
    sharpness: float  # It can be compared only within a burst.
    look: Pixels  # A small picture, by which it is found in other frames.


def measure_frames(files: Iterable[str]) -> Iterator[Subject | None]:
    """Each file's view of the subject of the first, or None if it is unreadable or tiny."""

    def measure(file: str, look: Pixels | None = None) -> Subject | None:
        (subject,) = _decoders.map(partial(_measure, look=look), [file])
        return None if isinstance(subject, Rejected) else subject

    rest, threads = iter(files), core_count()
    for file in rest:
        yield (first := measure(file))
        if first:
            yield from map_ahead(partial(measure, look=first.look), rest, threads, threads)


def _measure(path: Path, look: Pixels | None) -> Subject | None:
    try:
        with path.open("rb") as file:
            image = open_image(file, WHOLE)
    except OSError:
        return None
    for name in "icc_profile", COLOUR_TAGS:  # True colours would take longer than all the rest.
        image.info.pop(name, None)
    image = to_srgb(image)
    scale = max(image.size) / SMALL
    if min(image.size) < max(SMALL / 2, 2 * BLOCKS * scale):
        return None
    size = round(image.width / scale), round(image.height / scale)
    small = np.asarray(image.resize(size, reducing_gap=2))
    if look is None:
        left, top, side = _face(small) or _most_striking(small)
    elif (side := len(look)) <= min(size):
        fits = cv2.matchTemplate(small, look, cv2.TM_CCOEFF_NORMED)
        left, top = cv2.minMaxLoc(fits)[3]
    else:
        return None
    crop = image.crop((left * scale, top * scale, (left + side) * scale, (top + side) * scale))
    spot = (left + side / 2) / size[0], (top + side / 2) / size[1]
    sharpness = _sharpness(np.asarray(crop.convert("L"), np.float32))
    return Subject(spot, sharpness, small[top : top + side, left : left + side])


def _face(small: Pixels) -> tuple[int, int, int] | None:
    """The left, top and side of a square around the eyes of the largest face, seen from ahead."""
    if not len(faces := _face_finder().detectMultiScale(small, minNeighbors=FACE_VOTES)):
        return None
    left, top, side, _ = map(int, max(faces, key=lambda face: face[2]))
    return left + side // 6, top + side // 8, 2 * side // 3


@cache
def _face_finder() -> Any:
    # OpenCV cannot open a path with accents on Windows, so it is given the text.
    text = (Path(cv2.__file__).parent / "data/haarcascade_frontalface_alt2.xml").read_text("utf-8")
    storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    (finder := cv2.CascadeClassifier()).read(storage.getFirstTopLevelNode())
    return finder


def _most_striking(small: Pixels) -> tuple[int, int, int]:
    """The square near the centre that differs most from what surrounds it.

    It is judged on a blurred copy, so that a background cannot win by being in focus.
    """
    side = round(SUBJECT * min(small.shape[:2]))
    colours = cv2.cvtColor(small.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    near, around = (cv2.GaussianBlur(colours, (0, 0), share * side) for share in (0.04, 0.25))
    contrast = np.linalg.norm(near - around, axis=2)
    down, across = (cv2.getGaussianKernel(n, CENTRE * n) for n in contrast.shape)
    weights = (contrast * down * across.T * contrast.size).astype(np.float32)
    sums = cv2.matchTemplate(weights, np.ones((side, side), np.float32), cv2.TM_CCORR)
    left, top = cv2.minMaxLoc(sums)[3]
    return left, top, side


def _sharpness(grey: Pixels) -> float:
    """The fine detail at edges, less what noise gives flat parts, for the subject's contrast."""

    def energy(levels: Pixels) -> Pixels:
        squares = cv2.Laplacian(levels, cv2.CV_32F) ** 2
        return cv2.resize(squares, (BLOCKS, BLOCKS), interpolation=cv2.INTER_AREA).ravel()

    fine, coarse = (cv2.GaussianBlur(grey, (0, 0), n * GRAIN) for n in (1, 4))
    flat, *_, edges = np.split(energy(coarse).argsort(), 4)
    energies = energy(fine)
    details = np.sqrt((energies[edges] - np.median(energies[flat])).clip(0))
    bell = cv2.getGaussianKernel(BLOCKS, CENTRE * BLOCKS)  # The corners may be background.
    detail = np.average(details, weights=np.outer(bell, bell).ravel()[edges])
    return float(detail / (coarse.std() + 1)) + LEAST_DETAIL
