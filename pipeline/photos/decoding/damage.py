"""Finds the damage that decoders pass over, and reads JPEGs that lack only their end marker.

A broken download leaves zeros where data should be, and most decoders turn them into a flat area.
"""

import io
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse

from PIL import Image

from foveal.pipeline.photos.decoding import boxes
from foveal.pipeline.photos.decoding.drafts import Size, load_draft, smallest_draft
from foveal.pipeline.photos.decoding.reasons import Reason, Rejected
from foveal.shards import photo_files
from foveal.shards.photo_files import JPEG_END, JPEG_SCAN, JpegSegment, riff_chunk

ZERO_FILLED = f"{Reason.BROKEN} (partly filled with zeros)"
SECTOR = bytes(512)
ZEROS = re.compile(SECTOR + b"\0*")
ANY_MARKER = re.compile(rb"\xff[^\x00\xff]|\Z")
RESTART = re.compile(rb"\xff[\xd0-\xd7]")
LAST_BYTES = 16
LAST_ZEROS = 8  # A scan may end in a few zeros of its own.
PROGRESSIVE_FRAMES = (0xC2, 0xCA)
# Bytes that change any part of an image that is decoded from them. None starts a marker.
NOISE = bytes(167 * number % 251 for number in range(1, 257))


def check_zero_fill(kind: str, content: bytes) -> None:
    """Reject a zero-filled file other than a JPEG. In uncompressed formats, zeros are black."""
    if kind not in ("PNG", "WEBP", "HEIF", "AVIF") or SECTOR not in content:
        return
    if kind == "PNG":
        chunks = (chunk for name, chunk in photo_files.png_chunks(content) if name == b"IDAT")
        is_filled = any(zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]) for chunk in chunks)
    elif kind == "WEBP":
        is_filled = any(_webp_ends_early(*chunk) for chunk in photo_files.webp_chunks(content))
    else:  # HEVC and AV1 never code an image with so many zeros.
        is_filled = any(content.find(SECTOR, *span) >= 0 for span in boxes.coded_spans(content))
    if is_filled:
        raise Rejected(ZERO_FILLED)


def _webp_ends_early(name: bytes, body: bytes) -> bool:
    """Flat areas give runs of zeros too, but then the decoder needs the data up to its end."""
    if name not in (b"VP8 ", b"VP8L") or SECTOR not in body:
        return False
    shorter = riff_chunk(b"RIFF", b"WEBP" + riff_chunk(name, body[: -len(SECTOR) // 4]))
    try:
        Image.open(io.BytesIO(shorter), formats=["WEBP"]).load()
    except OSError:
        return False
    return True


def read_jpeg(
    image: Image.Image, content: bytes, draft: Size | None, reduce_to: int | None
) -> Image.Image:
    """Decode an opened JPEG at `draft`, or at the least that the working size `reduce_to` needs.

    Only a suspect file is decoded more than once. It is checked at `draft`, whatever `reduce_to`.
    """
    size = (reduce_to and smallest_draft(image, reduce_to)) or draft
    failure = None
    try:
        load_draft(image, size)
    except OSError as error:
        failure = error
    if not (failure or content.endswith(b"\0") or SECTOR in content):
        return image
    segments = list(photo_files.jpeg_segments(content))
    lacks_end = segments[-1].data.stop == len(content)
    if lacks_end:
        content = content.removesuffix(b"\xff")
        image = _decode(content + JPEG_END, size)
    elif failure:
        raise failure
    suspect = _SuspectJpeg(content, segments, draft)
    if not suspect.are_zeros_real():
        raise Rejected(ZERO_FILLED)
    if lacks_end and (not suspect.has_every_scan() or suspect.reads_past(len(content))):
        raise Rejected(Reason.BROKEN)
    return image


@dataclass(frozen=True)
class _SuspectJpeg:
    """A JPEG with long runs of zeros or no end marker, which may still be whole."""

    content: bytes
    segments: list[JpegSegment]
    draft: Size | None

    @cached_property
    def _pixels(self) -> bytes:
        return _decode(self.content + JPEG_END, self.draft).tobytes()

    def are_zeros_real(self) -> bool:
        """Whether the longest run of zeros is a flat area, or padding that is never decoded.

        Real data ends just where its blocks do. After lost data, the decoder ends early or late.
        """
        scans = [segment for segment in self.segments if segment.marker == JPEG_SCAN]
        if not any(self._zero_runs(scans)):
            return True
        if not self.has_every_scan():
            return False
        run = max(self._zero_runs(filterfalse(_refines_means, scans)), key=len, default=None)
        if run is None:
            return True
        end = self._next_marker(run.stop)
        # It takes more noise to show in a flat area, which may be clipped to white or black.
        ends_flat = self.content.count(0, end - LAST_BYTES, end) > LAST_BYTES // 2
        if self.reads_past(end - (min(len(NOISE), len(run) // 2) if ends_flat else LAST_BYTES)):
            return not self.reads_past(end)
        return not self.reads_past(run.start + LAST_ZEROS)

    def reads_past(self, offset: int) -> bool:
        """Whether the image changes when noise replaces a scan's data from this offset on."""
        scan = max(part.data.start for part in self.segments if part.data.start <= offset)
        restart = bytes([0xFF, 0xD0 + len(RESTART.findall(self.content, scan, offset)) % 8])
        rest = self.content[self._next_marker(offset) :]
        # Where restart markers were lost, the decoder skips to the one that is due.
        noise = NOISE if rest.startswith(restart) else NOISE + restart + NOISE
        changed = _decode(self.content[:offset] + noise + rest + JPEG_END, self.draft)
        return changed.tobytes() != self._pixels

    def has_every_scan(self) -> bool:
        """Whether a progressive JPEG gives the last bit of each channel's 64 coefficients."""
        frame = next((part for part in self.segments if part.marker in PROGRESSIVE_FRAMES), None)
        if frame is None:
            return True
        finished = {
            (channel, coefficient)
            for marker, body, _ in self.segments
            if marker == JPEG_SCAN and body[-1] % 16 == 0
            for channel in body[1:-3:2]
            for coefficient in range(body[-3], body[-2] + 1)
        }
        return len(finished) >= 64 * frame.body[5]

    def _zero_runs(self, scans: Iterable[JpegSegment]) -> Iterator[range]:
        """The long runs of zeros in these scans, and the run that ends the file."""
        for scan in scans:
            for run in ZEROS.finditer(self.content, scan.data.start, scan.data.stop):
                yield range(*run.span())
        tail = range(len(self.content.rstrip(b"\0")), self.segments[-1].data.stop)
        if len(tail) > LAST_ZEROS:
            yield tail

    def _next_marker(self, offset: int) -> int:
        return next(ANY_MARKER.finditer(self.content, offset)).start()


def _refines_means(scan: JpegSegment) -> bool:
    """Such a scan is plain bits, so zeros in it prove nothing."""
    return scan.body[-3] == 0 and scan.body[-1] >> 4 > 0


def _decode(content: bytes, draft: Size | None) -> Image.Image:
    return load_draft(Image.open(io.BytesIO(content), formats=["JPEG"]), draft)
