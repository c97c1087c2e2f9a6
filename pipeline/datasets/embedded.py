"""Reads the XMP, EXIF and IPTC inside a photo, without decoding its pixels."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, ImageFile, IptcImagePlugin, PngImagePlugin, TiffImagePlugin

from foveal.pipeline.datasets.xmp import BadXmp, Xmp
from foveal.pipeline.decoding.formats import SIGNATURE_BYTES, format_of
from foveal.pipeline.decoding.reasons import NEEDS_HEIC, import_extra, rejecting_damage
from foveal.pipeline.decoding.tiff_tags import first_directory

# Raw files that are not TIFFs, such as CR3 and RAF, have their metadata near the start.
SEARCHED_BYTES = 2**21
PACKET = re.compile(rb"<(x:x[ma]pmeta)\b.*?(</\1>|\Z)", re.DOTALL)
EXIF_START = re.compile(rb"(CMT1|Exif\0\0)(?=II\*\0|MM\0\*)")
PNG_METADATA = (b"iTXt", b"tEXt", b"zTXt", b"eXIf")


@dataclass(frozen=True)
class Embedded:
    """A photo's own metadata. `exif` is its first directory."""

    xmp: Xmp = field(default_factory=Xmp)
    exif: Mapping[int, Any] = field(default_factory=dict)
    iptc: Mapping[tuple[int, int], Any] = field(default_factory=dict)


def read_embedded(path: Path) -> Embedded:
    """Raises `Rejected`, `BadXmp` or `OSError` if a rating in the photo may be unreadable."""
    iptc = None
    with path.open("rb") as file, rejecting_damage():
        kind = format_of(file.read(SIGNATURE_BYTES))
        file.seek(0)
        if kind in ("JPEG", "WEBP", "AVIF"):
            image = Image.open(file, formats=[kind])
            info, iptc = image.info, _iptc(image)
        elif kind == "HEIF":
            info = import_extra(NEEDS_HEIC).open_heif(file).info
        elif kind == "PNG":
            info = _png_info(file)
        else:
            packet, exif = _from_tiff_or_raw(file)
            return Embedded(_parse(packet), exif)
        exif = _tags(io.BytesIO((info.get("exif") or b"").removeprefix(b"Exif\0\0")))
    return Embedded(_parse(info.get("xmp")), exif, iptc or {})


def _parse(packet: bytes | str | None) -> Xmp:
    content = packet.encode() if isinstance(packet, str) else packet or b""
    try:
        return Xmp(content.strip(b"\0 \t\r\n"))
    except BadXmp:
        if b"rating" in content.lower():
            raise
        return Xmp()


def _iptc(image: ImageFile.ImageFile) -> Mapping[tuple[int, int], Any] | None:
    try:
        return IptcImagePlugin.getiptcinfo(image)
    except (SyntaxError, OSError):  # It holds no rating, so damage to it stops nothing.
        return None


def _png_info(file: BinaryIO) -> dict[Any, Any]:
    """Pillow itself reads the chunks that follow the pixels only once it has decoded them."""
    stream = PngImagePlugin.PngStream(file)
    file.seek(8)
    while (chunk := stream.read())[0] != b"IEND":
        kind, start, length = chunk
        if kind in PNG_METADATA:
            stream.call(kind, start, length)
        file.seek(start + length + 4)
    info = stream.im_info
    for key, name in ("xmp", "xmp"), ("exif", "exif"), ("exif", "APP1"):
        if profile := info.get(f"Raw profile type {name}"):  # As ImageMagick and Exiv2 write it.
            info.setdefault(key, bytes.fromhex(profile.split(maxsplit=2)[2]))
    return {"xmp": info.get("XML:com.adobe.xmp"), **info}


def _from_tiff_or_raw(file: BinaryIO) -> tuple[Any, dict[int, Any]]:
    exif = _tags(file)
    packet = exif.get(TiffImagePlugin.XMP)
    if isinstance(packet, tuple):
        packet = packet[0]
    # A standard TIFF's directory says all. Panasonic's XMP is in the JPEG that its raw holds.
    file.seek(0)
    if packet or file.read(4) in TiffImagePlugin.PREFIXES:
        return packet, exif
    start = file.read(SEARCHED_BYTES)
    if found := EXIF_START.search(start):
        exif = _tags(io.BytesIO(start[found.end() :])) | exif
    return found[0] if (found := PACKET.search(start)) else None, exif


def _tags(file: BinaryIO) -> dict[int, Any]:
    return dict(first_directory(file) or {})
