"""Which photo stands for a group, in `select --best-of-group`, `stars` and the gallery."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from PIL.ExifTags import IFD, Base

from foveal.pipeline.metadata.capture import read_capture
from foveal.pipeline.photos.decoding import Rejected, read_header
from foveal.pipeline.photos.decoding.formats import identify
from foveal.pipeline.photos.decoding.reasons import rejecting_damage
from foveal.runtime.photo_formats import RAW
from foveal.shards.copies.shots import Capture
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.recompression import is_made_from, read_greys
from foveal.tools.score_files.row import Score
from foveal.tools.score_files.sharpness import Subject, measure_frames

SMALLER = 0.9  # Of the pixels. A smaller difference may be a sensor's margins, or an added border.
# Cameras write the first two, and the web's formats are made from the others.
FORMAT_RANKS = {RAW: 2, "HEIF": 1, "WEBP": -1, "AVIF": -1, "GIF": -1}
# These tell apart the frames of one second. The first that both photos have counts.
FRAME_TAGS = (Base.SubsecTimeOriginal, Base.MakerNote)
DECODED_AT_ONCE = 16
AS_SHARP = 0.8  # Of the sharpest frame's detail. A smaller loss may come of noise or movement.


class Members:
    """The photos of one group. Their files are read only as far as an answer needs."""

    def __init__(self, rows: Sequence[Score], find: Find) -> None:
        self._members = [_Member(row, find) for row in rows]
        self._greys = lru_cache(DECODED_AT_ONCE)(read_greys)

    def best(self) -> Score:
        return self.ranked()[0]

    def ranked(self) -> list[Score]:
        """The originals by `quality` and then `score`, but with clearly softer frames last."""
        return sorted((member.row for member in self._originals(_merit)), key=self._softness)

    def why(self) -> str:
        """What puts the best ahead: `sharpness`, `quality`, `score`, `order` or `original`."""
        best, *others = self.ranked()
        if not others:
            return "original"
        if self._softness(others[0]) or best != next(self._originals(_merit)).row:
            return "sharpness"
        differ = (n for n in ("quality", "score") if getattr(best, n) != getattr(others[0], n))
        return next(differ, "order")

    def spots(self) -> dict[Score, tuple[float, float]]:
        """Where each photo has the subject, as shares of its width and height."""
        found = {row: subject.spot for row, subject in self._subjects.items()}
        usual = next(iter(found.values()), (0.5, 0.5))
        return {member.row: found.get(member.row, usual) for member in self._members}

    def highest(self) -> Score:
        """The original with the highest score, up to which a threshold keeps the group."""
        return next(self._originals(_score)).row

    def _originals(self, key: Callable[["_Member"], Any]) -> Iterator["_Member"]:
        return filter(self._is_original, sorted(self._members, key=key, reverse=True))

    @cached_property
    def _subjects(self) -> dict[Score, Subject]:
        """Frames are decoded in full, so only where there are different ones to choose from."""
        files = {member.row: member.file for member in self._originals(_merit) if member.file}
        if len({row.fingerprint or row for row in files}) < 2:
            return {}
        subjects = zip(files, measure_frames(files.values()), strict=True)
        return {row: subject for row, subject in subjects if subject}

    def _softness(self, row: Score) -> float:
        """0 for a frame that is about as sharp as any, or that was not measured."""
        if row not in self._subjects:
            return 0
        sharpest = max(subject.sharpness for subject in self._subjects.values())
        return max(0, AS_SHARP - self._subjects[row].sharpness / sharpest)

    def _is_original(self, member: "_Member") -> bool:
        """If each is a copy of another, in a circle, then all count as originals."""
        return not self._is_copy(member) or all(map(self._is_copy, self._members))

    def _is_copy(self, member: "_Member") -> bool:
        if member.is_copy is None:
            others = (other for other in self._members if other is not member)
            member.is_copy = any(self._is_copy_of(member, other) for other in others)
        return member.is_copy

    def _is_copy_of(self, one: "_Member", other: "_Member") -> bool:
        """Whether `one` is a lesser version of `other`, and not just another frame."""
        few, many = sorted((one.pixels, other.pixels))
        if 0 < few < SMALLER * many:
            return one.pixels == few
        if one.is_other_frame(other):
            return False
        if one.origin != other.origin:
            return one.origin < other.origin
        if few != many:
            return one.pixels == few > 0
        is_same = one.row.fingerprint and one.row.fingerprint == other.row.fingerprint
        if is_same or not (one.file and other.file):
            return False
        copy, source = self._greys(one.file), self._greys(other.file)
        return bool(copy and source and is_made_from(copy, source))


class _Member:
    """A row, and what its file tells. Of a sample in a container, only the row is known."""

    def __init__(self, row: Score, find: Find) -> None:
        self.row, self.file = row, find(str(row.path)) if row.key is None else None
        self.is_copy: bool | None = None

    def is_other_frame(self, other: "_Member") -> bool:
        """Whether the camera's records say so."""
        if not (self.capture and other.capture):
            return False
        if self.capture.second != other.capture.second:
            return True
        pairs = zip(self._frame_tags, other._frame_tags, strict=True)
        return next((mine != theirs for mine, theirs in pairs if mine and theirs), False)

    @cached_property
    def pixels(self) -> int:
        """0 if unknown."""
        if self.row.width and self.row.height:
            return self.row.width * self.row.height
        with suppress(Rejected, OSError), self._open() as file:
            return math.prod(header.size) if (header := read_header(file)) else 0
        return 0

    @cached_property
    def capture(self) -> Capture | None:
        return read_capture(self.file) if self.file else None

    @cached_property
    def origin(self) -> tuple[int, bool]:
        """It is higher the nearer a file is to the camera. Exports often lose their EXIF."""
        kind = ""
        with suppress(Rejected, OSError), self._open() as file, rejecting_damage():
            kind = identify(file)
        return FORMAT_RANKS.get(kind, 0), self.capture is not None

    @cached_property
    def _frame_tags(self) -> list[object]:
        tags = {}
        with suppress(Rejected, OSError), self._open() as file, rejecting_damage():
            if (header := read_header(file)) and header.format != "PNG":  # That would decode it.
                tags = header.getexif().get_ifd(IFD.Exif)
        return [tags.get(tag) for tag in FRAME_TAGS]

    def _open(self) -> BinaryIO:
        return Path(self.file).open("rb") if self.file else io.BytesIO()


def _score(member: _Member) -> float:
    return member.row.score or 0


def _merit(member: _Member) -> tuple[float, float]:
    quality = member.row.quality
    return -math.inf if quality is None else quality, _score(member)
