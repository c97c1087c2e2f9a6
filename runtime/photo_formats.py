"""Tells photos and their sidecars by their suffixes, and photos by their first bytes."""

import re

COMMON_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"),
    *(".tif", ".tiff", ".bmp", ".gif", ".heic", ".heif"),
)
RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq"),
    *(".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"),
    *(".rwl", ".sr2", ".srf", ".srw", ".x3f"),
)
PHOTO_SUFFIXES = (
    *COMMON_SUFFIXES,
    *RAW_SUFFIXES,
    *(".avif", ".hif", ".mpo", ".jif", ".apng", ".jxl", ".jxr", ".jp2", ".j2k", ".jpf", ".jpx"),
    *(".psd", ".psb", ".xcf", ".exr", ".tga", ".pcx", ".qoi", ".ppm", ".pgm", ".pnm"),
)
SIDECAR_SUFFIXES = (
    *(".xmp", ".acr", ".aae", ".pp3", ".arp", ".dop", ".on1", ".rrdata"),
    *(".json", ".txt", ".caption", ".xml", ".yml", ".mov", ".mp4", ".wav"),
)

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


def is_photo(name: str) -> bool:
    """Whether a name has a photo's suffix."""
    return name.lower().endswith(PHOTO_SUFFIXES)


def without_suffix(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and "/" not in suffix else name


def format_of(start: bytes) -> str | None:
    """The format whose signature a file starts with, whether Foveal reads it or not."""
    return next((name for name, signature in SIGNATURES.items() if signature.match(start)), None)
