"""Reads the XMP, EXIF and IPTC inside a photo, without decoding its pixels."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, PngImagePlugin, TiffImagePlugin, TiffTags

from foveal.pipeline.metadata.xmp import BadXmp, Xmp
from foveal.pipeline.photos.decoding.exif import first_directory
from foveal.pipeline.photos.decoding.reasons import Reason, import_extra, rejecting_damage
from foveal.runtime.photo_formats import SIGNATURE_BYTES, format_of

# Raw files that are not TIFFs, such as CR3 and RAF, have their metadata near the start.
SEARCHED_BYTES = 2**21
PACKET = re.compile(rb"<(x:x[ma]pmeta)\b.*?(</\1>|\Z)", re.DOTALL)
EXIF_START = re.compile(rb"(CMT1|Exif\0\0)(?=II\*\0|MM\0\*)")
PNG_METADATA = (b"iTXt", b"tEXt", b"zTXt", b"eXIf")
IPTC_RESOURCE = 0x0404
# What comes before the IPTC among Photoshop's resources: a mark, a short name and a length.
BEFORE_IPTC = re.compile(rb"\A.*?8BIM\x04\x04(\0\0|.\w+\0?)....", re.DOTALL)


@dataclass(frozen=True)
class Embedded:
    """A photo's own metadata. `exif` is its first directory."""

    xmp: Xmp = field(default_factory=Xmp)
    exif: Mapping[int, Any] = field(default_factory=dict)
    iptc: Mapping[tuple[int, int], list[bytes]] = field(default_factory=dict)


def read_embedded(path: Path) -> Embedded:
    """Raises `Rejected`, `BadXmp` or `OSError` if a rating in the photo may be unreadable."""
    with path.open("rb") as file, rejecting_damage():
        kind = format_of(file.read(SIGNATURE_BYTES))
        file.seek(0)
        if kind in ("JPEG", "WEBP", "AVIF"):
            info = Image.open(file, formats=[kind]).info
        elif kind == "HEIF":
            info = import_extra(Reason.NEEDS_HEIC).open_heif(file).info
        elif kind == "PNG":
            info = _png_info(file)
        else:
            packet, exif = _from_tiff_or_raw(file)
            iptc = exif.get(TiffImagePlugin.IPTC_NAA_CHUNK)
            iptc = iptc or exif.get(TiffImagePlugin.PHOTOSHOP_CHUNK)
            return Embedded(_parse(packet), exif, _iptc(iptc))
        exif = _tags(io.BytesIO((info.get("exif") or b"").removeprefix(b"Exif\0\0")))
    iptc = info.get("iptc") or info.get("photoshop", {}).get(IPTC_RESOURCE)
    return Embedded(_parse(info.get("xmp")), exif, _iptc(iptc))


def _parse(packet: bytes | str | None) -> Xmp:
    content = packet.encode() if isinstance(packet, str) else packet or b""
    try:
        return Xmp(content.strip(b"\0 \t\r\n"))
    except BadXmp:
        if b"rating" in content.lower():
            raise
        return Xmp()


def _iptc(block: object) -> dict[tuple[int, int], list[bytes]]:
    """Each data set's values, up to any damage. Pillow reads none from PNG or raw files."""
    data = BEFORE_IPTC.sub(b"", block) if isinstance(block, bytes) else b""
    values, start = defaultdict(list), 0
    while len(header := data[start : start + 5]) == 5 and header[0] == 0x1C:
        end = start + 5 + int.from_bytes(header[3:], "big")
        values[header[1], header[2]].append(data[start + 5 : end])
        start = end
    return values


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
    for key, name in ("xmp", "xmp"), ("exif", "exif"), ("exif", "APP1"), ("iptc", "iptc"):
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
    tags = first_directory(file)
    if tags and TiffImagePlugin.IPTC_NAA_CHUNK in tags:  # Its bytes are often marked as numbers.
        tags.tagtype[TiffImagePlugin.IPTC_NAA_CHUNK] = TiffTags.UNDEFINED
    return dict(tags or {})
