"""How arrays and ids become tar members. Nothing here unpickles or runs what it reads."""

import hashlib
import io
import struct
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

Array = NDArray[Any]

LONGEST_KEY = 200
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_GREY, PNG_RGB = 0, 2
PNG_FILTER_UP = 2


class Member(NamedTuple):
    """One file in a tar."""

    extension: str
    content: bytes


def tar_key(photo_id: str) -> str:
    """A safe file name for an id. It has no dot, since WebDataset ends a key at the first."""
    key = quote(photo_id, safe="", errors="surrogatepass").replace(".", "%2E")
    if len(key) <= LONGEST_KEY:
        return key
    return f"{key[: LONGEST_KEY - 32]}+{hashlib.sha256(key.encode()).hexdigest()[:31]}"


def fits_png(shape: tuple[int, ...], dtype: str) -> bool:
    has_size = len(shape) > 1 and 0 < min(shape) <= max(shape) <= 1_000_000  # libpng's limit.
    return dtype == "uint8" and has_size and shape[2:] in ((), (3,))


def encode(array: Array, *, find_runs: bool = True) -> Member:
    """8-bit grey and RGB become PNG, and any other array NPY.

    Without `find_runs`, a PNG takes a third less time, and is larger only where it is flat.
    """
    if fits_png(array.shape, array.dtype.name):
        return png(array.shape, _compress(array, find_runs))
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return Member("npy", buffer.getvalue())


def decode(content: bytes) -> Array:
    """The array in a PNG or NPY file."""
    if not content.startswith(PNG_SIGNATURE):
        return np.load(io.BytesIO(content), allow_pickle=False)
    import cv2  # Here, so that commands which read no image do not wait for it.

    image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        raise ValueError("not a valid PNG")
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def png(shape: tuple[int, ...], compressed_rows: bytes | memoryview) -> Member:
    """Wrap an image's compressed rows (a zlib stream) in a PNG file."""
    height, width = shape[:2]
    colour = PNG_GREY if len(shape) == 2 else PNG_RGB
    header = png_chunk(b"IHDR" + struct.pack(">IIBB3x", width, height, 8, colour))
    pixels = png_chunk(b"IDAT" + compressed_rows)
    return Member("png", b"".join([PNG_SIGNATURE, header, pixels, png_chunk(b"IEND")]))


def png_chunk(chunk: bytes) -> bytes:
    """Put the length before a chunk's name and data, and the checksum after them."""
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib_ng.crc32(chunk))


def _compress(image: Array, find_runs: bool) -> bytes:
    """One fixed filter with zlib-ng is twice as quick as OpenCV's encoder."""
    rows = image.reshape(len(image), -1)
    filtered = np.full((len(rows), 1 + rows.shape[1]), PNG_FILTER_UP, np.uint8)
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    # ISA-L is quicker still, but now and then gives other bytes for the same image.
    strategy = zlib_ng.Z_RLE if find_runs else zlib_ng.Z_HUFFMAN_ONLY
    deflate = zlib_ng.compressobj(1, memLevel=9, strategy=strategy)
    return deflate.compress(filtered.data) + deflate.flush()
