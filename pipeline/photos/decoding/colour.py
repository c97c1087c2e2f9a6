"""Turns a decoded image into upright 8-bit sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms

from foveal.pipeline.photos.decoding import nclx
from foveal.pipeline.photos.decoding.reasons import Rejected, rejecting_damage
from foveal.shards.photo_files import orientation

COLOUR_TAGS = "nclx_profile"  # The key in an image's `info`, as pillow-heif names it.
BRIGHTEST_FLOAT = 1.1  # White is 1, and sharpening can overshoot it.
UNKNOWN_WHITE = "32-bit or signed samples, whose white is unknown"
WHITE_IS_ZERO = 0
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@rejecting_damage()
def to_srgb(image: Image.Image) -> Image.Image:
    """Apply the orientation and the colour profile or tags, and put any transparency on white."""
    image.load()  # First, because loading a TIFF turns it upright.
    profile = image.info.get("icc_profile")
    tags = nclx.Tags.of(image.info.get(COLOUR_TAGS), profile)
    transpose = UPRIGHT.get(orientation(image))
    if image.mode.startswith("I") or image.mode == "F":
        image = _scale_grey(image)
    if transpose is not None:
        image = image.transpose(transpose)

    alpha = None
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != mode:
        image = image.convert(mode)
    if tags:
        image = Image.fromarray(nclx.convert(np.asarray(image.convert("RGB")), tags))
    elif profile and (transform := _srgb_transform(profile, mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def to_eight_bits(levels: nclx.Pixels, white_is_zero: bool = False) -> Image.Image:
    """An 8-bit image from levels that run from 0 to 1."""
    levels = np.nan_to_num(levels)
    if levels.max() > BRIGHTEST_FLOAT:
        raise Rejected(UNKNOWN_WHITE)
    if white_is_zero:
        levels = 1 - levels
    return Image.fromarray((255 * levels).round().clip(0, 255).astype(np.uint8))


def _scale_grey(image: Image.Image) -> Image.Image:
    """Scale 16-bit or float grey to 8 bits. Pillow's own conversion would clip it."""
    if image.mode == "I":
        raise Rejected(UNKNOWN_WHITE)
    levels = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
    photometric = image.getexif().get(ExifTags.Base.PhotometricInterpretation)
    return to_eight_bits(levels, photometric == WHITE_IS_ZERO)


@lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform to sRGB. None if the profile is sRGB, or is broken (browsers ignore it too)."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        colours = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
        converted = np.asarray(transform.apply(Image.fromarray(colours)), int)
        if np.abs(converted - colours).max() <= 1:
            return None
    return transform
