"""Finds what the decoders do not report in a HEIC or AVIF container (ISO/IEC 23008-12)."""

import io
import struct
from collections.abc import Iterator

CODED_ITEMS = (b"hvc1", b"av01")


class _Fields(io.BytesIO):
    def number(self, size: int) -> int:
        field = self.read(size)
        if len(field) < size:
            raise EOFError
        return int.from_bytes(field)


def colour_tags(content: bytes) -> dict[str, int] | None:
    """The nclx tags of the primary image, under pillow-heif's names."""
    meta = _meta(content)
    parts = dict(_boxes(meta.get(b"iprp", b"")))
    if b"ipma" not in parts:
        return None
    properties = dict(enumerate(_boxes(parts[b"ipco"]), 1))
    fields = _Fields(parts[b"ipma"])
    version, is_wide = fields.number(1), fields.number(3) & 1
    for _ in range(fields.number(4)):
        item = fields.number(4 if version else 2)
        for _ in range(fields.number(1)):
            index = fields.number(2) & 0x7FFF if is_wide else fields.number(1) & 0x7F
            kind, body = properties.get(index, (b"", b""))
            if kind + body[:4] == b"colrnclx" and item == int.from_bytes(meta[b"pitm"][4:]):
                primaries, transfer = struct.unpack_from(">HH", body, 4)
                return {"color_primaries": primaries, "transfer_characteristics": transfer}
    return None


def coded_spans(content: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch of the file that holds a compressed image or tile."""
    meta = _meta(content)
    if b"iloc" not in meta:
        return
    coded = set()
    for _, entry in _boxes(meta[b"iinf"][8 if meta[b"iinf"][0] else 6 :]):
        end = 8 if entry[0] > 2 else 6
        if entry[end + 2 : end + 6] in CODED_ITEMS:
            coded.add(int.from_bytes(entry[4:end]))
    fields = _Fields(meta[b"iloc"])
    version = fields.number(4) >> 24
    offset_size, length_size = divmod(fields.number(1), 16)
    base_size, index_size = divmod(fields.number(1), 16)
    id_size = 4 if version == 2 else 2
    for _ in range(fields.number(id_size)):
        item = fields.number(id_size)
        is_in_file = not (version and fields.number(2))
        fields.number(2)  # The data reference.
        base = fields.number(base_size)
        for _ in range(fields.number(2)):
            fields.number(index_size if version else 0)
            start, length = base + fields.number(offset_size), fields.number(length_size)
            if is_in_file and item in coded:
                yield start, start + length


def properties(content: bytes) -> bytes:
    """What the container says of its images: their sizes, colours, crops and rotations."""
    return _meta(content).get(b"iprp", b"")


def _meta(content: bytes) -> dict[bytes, bytes]:
    return dict(_boxes(next((body[4:] for kind, body in _boxes(content) if kind == b"meta"), b"")))


def _boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start + 8 <= len(content):
        size, kind = struct.unpack_from(">I4s", content, start)
        header = 8
        if size == 1:
            header, size = 16, int.from_bytes(content[start + 8 : start + 16])
        end = start + size if size >= header else len(content)
        yield kind, content[start + header : end]
        start = end
