"""Reads the XMP, EXIF and IPTC inside a photo, without decoding its pixels."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from foveal.pipeline.metadata.xmp import BadXmp, Xmp
from foveal.pipeline.photos.decoding.exif import png_info, read_directory, read_exif
from foveal.pipeline.photos.decoding.reasons import Reason, import_extra, rejecting_damage
from foveal.runtime.photo_formats import RAW, SIGNATURE_BYTES, format_of

# Raw files that are not TIFFs, such as CR3 and RAF, have their metadata near the start.
SEARCHED_BYTES = 2**21
PACKET = re.compile(rb"<(x:x[ma]pmeta)\b.*?(</\1>|\Z)", re.DOTALL)
IPTC_RESOURCE = 0x0404
# What comes before the IPTC among Photoshop's resources: a mark, a short name and a length.
BEFORE_IPTC = re.compile(rb"\A.*?8BIM\x04\x04(\0\0|.\w+\0?)....", re.DOTALL)


@dataclass(frozen=True)
class Embedded:
    """A photo's own metadata."""

    xmp: Xmp = field(default_factory=Xmp)
    exif: Mapping[int, Any] = field(default_factory=dict)
    iptc: Mapping[tuple[int, int], list[bytes]] = field(default_factory=dict)


def read_embedded(path: Path) -> Embedded:
    """Raises `Rejected`, `BadXmp` or `OSError` if a rating in the photo may be unreadable."""
    with path.open("rb") as file, rejecting_damage():
        kind = format_of(file.read(SIGNATURE_BYTES))
        file.seek(0)
        if kind in ("JPEG", "WEBP", "AVIF", "HEIF", "PNG"):
            info = _info(file, kind)
            block = (info.get("exif") or b"").removeprefix(b"Exif\0\0")
            exif, packet = dict(read_directory(io.BytesIO(block))), info.get("xmp")
            iptc = info.get("iptc") or info.get("photoshop", {}).get(IPTC_RESOURCE)
        else:
            exif = dict(read_exif(file)) if kind in ("TIFF", RAW) else {}
            packet = exif.get(Tag.XMLPacket) or _search_for_xmp(file)
            iptc = exif.get(Tag.IPTCNAA) or exif.get(Tag.ImageResources)
    packet = packet[0] if isinstance(packet, tuple) else packet
    return Embedded(_parse(packet), exif, _iptc(iptc))


def _info(file: BinaryIO, kind: str) -> dict[Any, Any]:
    if kind == "HEIF":
        return import_extra(Reason.NEEDS_HEIC).open_heif(file).info
    return png_info(file) if kind == "PNG" else Image.open(file, formats=[kind]).info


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


def _search_for_xmp(file: BinaryIO) -> bytes | None:
    """A standard TIFF's directory says all. Panasonic's XMP is in the JPEG that its raw holds."""
    file.seek(0)
    if file.read(4) in TiffImagePlugin.PREFIXES:
        return None
    return found[0] if (found := PACKET.search(file.read(SEARCHED_BYTES))) else None
