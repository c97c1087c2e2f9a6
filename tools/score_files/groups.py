"""Groups scored photos that are one shot: copies, raw-and-JPEG pairs and bursts.

A false group loses a photo from a selection. So this divides the groups that splits use, and keeps
only the links that colour thumbnails and EXIF confirm.
"""

import hashlib
import tempfile
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from foveal.pipeline.metadata.capture import read_capture
from foveal.pipeline.photos.decoding.fingerprint import as_letters
from foveal.shards.copies.search import threshold_among
from foveal.shards.copies.shots import (
    BURST_LIKENESS,
    BURST_SPAN,
    EARLIER_FRAMES,
    FACTS,
    NONE,
    SHIFT,
    Capture,
    Facts,
    Sets,
    facts_of,
    find_shots,
    in_capture_order,
)
from foveal.shards.copies.signatures import FLAT_SIGNATURE, SIGNATURE_BYTES, likeness
from foveal.tools.score_files.likeness import (
    MARKED,
    MOVING,
    RESAVED,
    STILL,
    THUMBNAIL_BYTES,
    Overlay,
    Tolerance,
)
from foveal.tools.score_files.row import Score

COPY_MARGIN = 0.1  # Above the threshold that keeps copies in one split.
BURST_GAP = 2  # Seconds since the previous frame.
RETAKE_LIKENESS = 0.8  # After a longer gap.
# As shares of the frame: the largest offset of a copy, and the least travel of a panorama.
COPY_OFFSET, SWEEP = 0.04, 0.15
BIAS_STEP, EXPOSURE_STEP = 0.2, 0.6  # In stops. Metering alone moves exposure by a third or a half.
TAG_LETTERS = 8
ROW_BYTES = SIGNATURE_BYTES + THUMBNAIL_BYTES


@dataclass(frozen=True)
class GroupNames:
    """Each row's group, such as `kqzfwbxa-12`, or None for a row with an error.

    The tag comes from the names of all the rows, so that joined files of scores share no group.
    It is letters, since a spreadsheet would round a long number.
    """

    tag: str
    numbers: NDArray[np.int64]  # From 1 in order of appearance, and 0 for no group.

    def __getitem__(self, row: int) -> str | None:
        return f"{self.tag}-{number}" if (number := self.numbers[row]) else None


def find_groups(scores: Iterable[Score]) -> GroupNames:
    """Name each score's group.

    The scores need their signatures. Capture times are read from the files of those with no key.
    """
    names, is_scored = hashlib.blake2b(digest_size=TAG_LETTERS), bytearray()
    with tempfile.TemporaryFile() as file:

        def read(score: Score) -> tuple[float, ...]:
            names.update(ascii((score.path, score.key)).encode())
            is_scored.append(not score.error)
            content = score.signature or FLAT_SIGNATURE
            file.write(content.ljust(ROW_BYTES, b"\0"))
            picture = b"" if content.startswith(FLAT_SIGNATURE) else content
            path = None if score.error or score.key is not None else score.path
            return facts_of(picture, path, read_capture(path) if path else None)

        facts = np.fromiter(map(read, scores), FACTS)
        if not len(facts):
            return GroupNames("", np.zeros(0, np.int64))
        file.flush()
        groups = _Groups(facts, np.asarray(np.memmap(file, np.uint8, "r")).reshape(-1, ROW_BYTES))
        groups.join_namesakes()
        groups.join_copies()
        groups.join_bursts()
    numbers, scored = np.zeros(len(facts), np.int64), np.frombuffer(is_scored, bool)
    _, firsts, sets = np.unique(groups.leaders()[scored], return_index=True, return_inverse=True)
    numbers[scored] = firsts.argsort().argsort()[sets] + 1
    return GroupNames(as_letters(names.digest()), numbers)


class _Groups(Sets):
    """The confirmed groups. A leader's facts hold the capture of any photo in its set."""

    def __init__(self, facts: Facts, rows: NDArray[np.uint8]) -> None:
        super().__init__(len(facts))
        self.facts = facts
        self.signatures, self.thumbnails = rows[:, :SIGNATURE_BYTES], rows[:, SIGNATURE_BYTES:]
        self.shots = find_shots(self.signatures, facts)

    def join_namesakes(self) -> None:
        """A raw file and its twin, which may be developed in any way, and two forms of a photo."""
        for one, other in self.shots.namesakes:
            if self.facts["is_raw"][[one, other]].any() or self._match(one, other, STILL):
                self._join(one, other)

    def join_copies(self) -> None:
        """Photos that look the same, unless one camera took them at different times."""
        threshold = threshold_among(len(self.facts)) + COPY_MARGIN
        for link in self.shots.copies:
            one, other = map(self.leader, link)
            if one == other or self.shots.leaders[one] != self.shots.leaders[other]:
                continue
            first, second = self.facts[one], self.facts[other]
            is_retake = first["camera"] == second["camera"] and first["second"] != second["second"]
            is_same = first["picture"] == second["picture"] and not self._is_bracket(one, other)
            if is_same or (
                not is_retake
                and likeness(self.signatures[one], self.signatures[other]) >= threshold
                and self._match(one, other, RESAVED, MARKED, most_offset=COPY_OFFSET)
            ):
                self._join(one, other)

    def join_bursts(self) -> None:
        """Divide the frames of each proposed group into bursts."""
        rows = in_capture_order(
            self.facts, np.flatnonzero(self.leaders() == np.arange(len(self.facts)))
        )
        rows = rows[np.argsort(self.shots.leaders[rows], kind="stable")]
        for _, group in groupby(
            rows.tolist(), lambda r: (self.shots.leaders[r], self.facts["camera"][r])
        ):
            frames = list(group)
            self._join_frames(frames, COPY_OFFSET if self._is_sweep(frames) else np.inf)

    def _join_frames(self, frames: list[int], most_offset: float) -> None:
        """Each frame must be like the first and soon after it, so a time-lapse cannot chain."""
        seconds = self.facts["second"]
        bursts: deque[list[int]] = deque(maxlen=EARLIER_FRAMES)  # The first and the last frame.
        for row in frames:
            for burst in bursts:
                first, last = burst
                is_quick = seconds[row] - seconds[last] <= BURST_GAP
                least, tolerance = (
                    (BURST_LIKENESS, MOVING) if is_quick else (RETAKE_LIKENESS, STILL)
                )
                if (
                    seconds[row] - seconds[first] <= BURST_SPAN
                    and likeness(self.signatures[first], self.signatures[row], SHIFT) >= least
                    and self._match(first, row, tolerance, most_offset=most_offset)
                ):
                    self._join(first, row)
                    burst[1] = row
                    break
            else:
                bursts.appendleft([row, row])

    def _is_sweep(self, frames: list[int]) -> bool:
        """Whether the camera turned across the scene, as it does for a panorama."""
        if len(frames) < 3:
            return False
        steps = [Overlay(*self.thumbnails[list(pair)]).offset for pair in pairwise(frames)]
        return bool(np.ptp(np.cumsum([(0, 0), *steps], axis=0), axis=0).max() > SWEEP)

    def _match(
        self, one: int, other: int, *tolerances: Tolerance, most_offset: float = np.inf
    ) -> bool:
        """Whether two photos have one exposure, and the same colours in the same places."""
        if self._is_bracket(one, other):
            return False
        overlay = Overlay(*self.thumbnails[[one, other]])
        return bool(abs(overlay.offset).max() <= most_offset and overlay.agrees(*tolerances))

    def _is_bracket(self, one: int, other: int) -> bool:
        """Whether the camera exposed two photos differently on purpose."""
        pair = self.facts[[one, other]]
        step = 0 if pair["is_bracket"].any() else EXPOSURE_STEP
        differs = np.ptp(pair["bias"]) > BIAS_STEP or np.ptp(pair["exposure"]) > step
        return bool(pair["camera"].all() and differs)

    def _join(self, one: int, other: int) -> None:
        """Join two sets, but never across the groups that splits use."""
        kept, joined = sorted(map(self.leader, (one, other)), key=lambda row: -self.sizes[row])
        if kept == joined or self.shots.leaders[kept] != self.shots.leaders[joined]:
            return
        self.merge(kept, joined)
        if self.facts["camera"][kept] == NONE:
            for field in Capture._fields:
                self.facts[field][kept] = self.facts[field][joined]
