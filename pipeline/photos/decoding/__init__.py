"""Turns a photo in any supported format into an upright 8-bit sRGB image."""

# ruff: noqa: F401

from foveal.pipeline.photos.decoding.colour import to_srgb
from foveal.pipeline.photos.decoding.readers import open_image, open_stored, read_header
from foveal.pipeline.photos.decoding.reasons import (
    DECODER_ERRORS,
    Reason,
    Rejected,
    is_worth_retrying,
)
