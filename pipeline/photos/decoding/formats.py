"""Tells a photo's format by its content."""

import re
from typing import BinaryIO

from foveal.pipeline.photos.decoding import tiff
from foveal.pipeline.photos.decoding.reasons import Rejected

SIGNATURE_BYTES = 64
RAW = "camera raw"
# The first match counts. The names in capitals are Pillow's.
SUPPORTED = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....)*avi[fs])",
    "HEIF": rb"....ftyp(he[iv][cxms]|m[is]f[12])",
    # Canon (three kinds), Fujifilm, Olympus, Panasonic, Minolta, Sigma and Phase One.
    RAW: rb"....ftypcrx |II\*\0....CR\x02|II....HEAPCCDR|FUJIFILM|IIR[OS]|MMOR|IIU\0|\0MRM|FOVb"
    rb"|(II\*\0....)?IIII.waR",
    "TIFF": rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
}
UNSUPPORTED = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEG XR": rb"II\xbc",
    "Photoshop PSD": rb"8BPS",
    "GIMP XCF": rb"gimp xcf",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "Netpbm": rb"P[1-6Ff]\s+(#|\d+\s+\d)|P7\nWIDTH",
    "PCX": rb"\x0a[\x00-\x05]\x01[\x01\x02\x04\x08]",
    "QOI": rb"qoif",
    "DPX": rb"SDPX|XPDS",
    "FITS": rb"SIMPLE  =",
}
SIGNATURES = {name: re.compile(start, re.S) for name, start in (SUPPORTED | UNSUPPORTED).items()}


def identify(file: BinaryIO) -> str:
    """The file's format, as a key of `SUPPORTED`. It calls no decoder that could crash."""
    file.seek(0)
    start = file.read(SIGNATURE_BYTES)
    if not start:
        raise Rejected("empty file")
    if (name := format_of(start)) is None:
        raise Rejected("not a photo in a known format")
    if name in UNSUPPORTED:
        raise Rejected(f"{name} is not supported: export it as JPEG or PNG")
    return RAW if name == "TIFF" and tiff.is_camera_raw(file) else name


def format_of(start: bytes) -> str | None:
    """The format whose signature a file starts with, whether Foveal reads it or not."""
    return next((name for name, signature in SIGNATURES.items() if signature.match(start)), None)
