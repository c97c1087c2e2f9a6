"""Groups scored photos that are one shot: copies, raw-and-JPEG pairs and bursts.

A false group loses a photo from a selection, so the rules are stricter than those for splits.
"""

import hashlib
import math
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from string import ascii_lowercase

import numpy as np
from numpy.typing import NDArray

from foveal.pipeline.metadata.capture import read_capture
from foveal.runtime.photo_names import RAW_SUFFIXES
from foveal.shards.copies import similar_pairs, threshold_among
from foveal.shards.signatures import FLAT_SIGNATURE, SIGNATURE_BYTES, Signatures, likeness
from foveal.tools.scoring.score import Score

COPY_MARGIN = 0.1  # Above the threshold that keeps copies in one split.
# One pair of unrelated photos in 10,000 is this alike, with a shift of up to 12% of the width.
BURST_LIKENESS, SHIFT = 0.55, 2
BURST_GAP, BURST_SPAN = 2, 9  # Seconds since the previous frame, and since the first.
RETAKE_LIKENESS = 0.8  # After a longer gap.
OPEN_BURSTS = 4  # Another photo may come between two frames.
MOST_FRAMES_A_SECOND = 60  # With more, the camera's clock has stopped.
TAG_LETTERS = 8
NONE = 0

# Names and signatures are kept as hashes, so that a million rows stay small. NONE means unknown.
FACTS = np.dtype(
    [
        *((name, np.int64) for name in ("picture", "stem", "path_stem", "second")),
        *(("camera", np.int32), ("is_raw", bool), ("is_scored", bool)),
    ]
)


def merit(score: Score) -> tuple[float, float]:
    """What the best photo of a group has most of: `quality` if there is one, and then `score`."""
    quality, overall = (-math.inf if n is None else n for n in (score.quality, score.score))
    return quality, overall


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
    cameras: dict[str, int] = {}
    names = hashlib.blake2b(digest_size=TAG_LETTERS)
    with tempfile.TemporaryFile() as file:

        def facts_of(score: Score) -> tuple[int, ...]:
            names.update(ascii((score.path, score.key)).encode())
            signature = (score.signature or FLAT_SIGNATURE)[:SIGNATURE_BYTES]
            file.write(signature)
            picture = NONE if signature == FLAT_SIGNATURE else hash(signature)
            if score.error or score.key is not None or score.path is None:
                return picture, NONE, NONE, NONE, NONE, False, not score.error
            folder, name = os.path.split(score.path)
            stem, suffix = os.path.splitext(name.casefold())  # noqa: PTH122 - a Path is slow to make
            second = camera = NONE
            if capture := read_capture(score.path):
                second, camera = (
                    capture.second,
                    cameras.setdefault(capture.camera, len(cameras) + 1),
                )
            is_raw = suffix in RAW_SUFFIXES
            return picture, hash(stem), hash((folder, stem)), second, camera, is_raw, True

        facts = np.fromiter(map(facts_of, scores), FACTS)
        if not len(facts):
            return GroupNames("", np.zeros(0, np.int64))
        file.flush()
        signatures = np.memmap(file, np.uint8, "r").reshape(-1, SIGNATURE_BYTES)
        groups = _Groups(facts, np.asarray(signatures))
        groups.join_pairs()
        groups.join_copies()
        groups.join_bursts()
    tag = "".join(ascii_lowercase[byte % len(ascii_lowercase)] for byte in names.digest())
    return GroupNames(tag, groups.numbers())


class _Groups:
    """Disjoint sets of rows. A set's leader stands for it when two sets are compared."""

    def __init__(self, facts: NDArray[np.void], signatures: Signatures) -> None:
        self.facts, self.signatures = facts, signatures
        self.parents, self.sizes = np.arange(len(facts)), np.ones(len(facts), np.int32)
        # For a leader, the capture of any photo in its set.
        self.cameras, self.seconds = facts["camera"].copy(), facts["second"].copy()

    def join_pairs(self) -> None:
        """Files of one name in one folder, and a raw file's twin in another folder."""
        is_raw = self.facts["is_raw"]
        for rows in self._alike_in("path_stem"):
            for one, other in combinations(rows[:MOST_FRAMES_A_SECOND], 2):
                if self.facts["camera"][[one, other]].all():
                    is_pair = np.ptp(self.facts["second"][[one, other]]) <= 1
                else:
                    is_pair = is_raw[[one, other]].any() or self._like(one, other, BURST_LIKENESS)
                if is_pair:
                    self._join(one, other)
        for rows in self._alike_in("camera", "second", "stem"):
            if len(rows) == 2 and is_raw[rows].sum() == 1:
                self._join(*rows)

    def join_copies(self) -> None:
        """Photos that look the same, unless one camera took them at different times."""
        is_distinct = self.facts["picture"] != NONE
        for first, *others in self._alike_in("picture"):
            is_distinct[others] = False
            for other in others:
                self._join(first, other)
        rows = np.flatnonzero(is_distinct)
        threshold = threshold_among(len(rows) or 1) + COPY_MARGIN
        for one, other, _ in similar_pairs(self.signatures, rows, rows):
            one, other = self._leader(one), self._leader(other)
            same_camera = self.cameras[one] == self.cameras[other]
            if one == other or (same_camera and self.seconds[one] != self.seconds[other]):
                continue
            if likeness(self.signatures[one], self.signatures[other]) >= threshold:
                self._join(one, other)

    def join_bursts(self) -> None:
        """Each frame must be like the first and soon after it, so a time-lapse cannot chain."""
        is_timed = self.facts["camera"] != NONE
        for same_time in self._alike_in("camera", "second"):
            is_timed[same_time] = len(same_time) <= MOST_FRAMES_A_SECOND
        cameras, seconds, rows = (
            self.facts["camera"],
            self.facts["second"],
            np.flatnonzero(is_timed),
        )
        rows = rows[np.lexsort((seconds[rows], cameras[rows]))]
        _, one_of_each_set = np.unique(self._leaders()[rows], return_index=True)
        bursts: deque[list[int]] = deque(maxlen=OPEN_BURSTS)  # The first and the last frame.
        for row in rows[np.sort(one_of_each_set)].tolist():
            for burst in bursts:
                first, last = burst
                if cameras[row] != cameras[first] or seconds[row] - seconds[first] > BURST_SPAN:
                    continue
                is_quick = seconds[row] - seconds[last] <= BURST_GAP
                if self._like(first, row, BURST_LIKENESS if is_quick else RETAKE_LIKENESS):
                    self._join(first, row)
                    burst[1] = row
                    break
            else:
                bursts.appendleft([row, row])

    def numbers(self) -> NDArray[np.int64]:
        numbers, is_scored = np.zeros(len(self.facts), np.int64), self.facts["is_scored"]
        leaders = self._leaders()[is_scored]
        _, firsts, sets = np.unique(leaders, return_index=True, return_inverse=True)
        numbers[is_scored] = firsts.argsort().argsort()[sets] + 1
        return numbers

    def _alike_in(self, *fields: str) -> Iterator[list[int]]:
        """Sets of two or more rows that agree in these fields, the first of which is known."""
        rows = np.flatnonzero(self.facts[fields[0]] != NONE)
        rows = rows[np.lexsort([self.facts[field][rows] for field in fields])]
        changes = np.any([np.diff(self.facts[field][rows]) != 0 for field in fields], axis=0)
        edges = np.flatnonzero(np.r_[True, changes, True])
        for n in np.flatnonzero(np.diff(edges) > 1):
            yield rows[edges[n] : edges[n + 1]].tolist()

    def _like(self, one: int, other: int, threshold: float) -> bool:
        return likeness(self.signatures[one], self.signatures[other], SHIFT) >= threshold

    def _leader(self, row: int) -> int:
        while self.parents[row] != row:
            row = int(self.parents[row])
        return row

    def _leaders(self) -> NDArray[np.int64]:
        leaders = self.parents
        while not np.array_equal(leaders, above := leaders[leaders]):
            leaders = above
        return leaders

    def _join(self, one: int, other: int) -> None:
        """The larger set keeps its leader, so that a slow pan cannot drag the leader along."""
        kept, joined = self._leader(one), self._leader(other)
        if kept == joined:
            return
        if self.sizes[joined] > self.sizes[kept]:
            kept, joined = joined, kept
        self.parents[joined] = kept
        self.sizes[kept] += self.sizes[joined]
        if self.cameras[kept] == NONE:
            self.cameras[kept], self.seconds[kept] = self.cameras[joined], self.seconds[joined]
