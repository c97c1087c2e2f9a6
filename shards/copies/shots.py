"""Finds the photos that are one shot: copies, files of one name, and the frames of a burst.

Splits keep each of these groups together. `foveal score` starts from the same groups and only
divides them, so photos that it calls one shot share a split.
"""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from foveal.runtime.photo_formats import RAW_SUFFIXES
from foveal.shards.copies.search import similar_pairs, similarity
from foveal.shards.copies.signatures import Signatures, details, likeness
from foveal.shards.labels import Rows

# One pair of unrelated photos in 10,000 is this alike, with a shift of up to 12% of the width.
BURST_LIKENESS, SHIFT = 0.55, 2
BURST_SPAN = 9  # Seconds.
EARLIER_FRAMES = 4  # Other photos may come between two frames.
MOST_FRAMES_A_SECOND = 60  # With more, the camera's clock has stopped.
NONE = 0

# Text is kept as hashes, so that a million rows stay small. NONE means unknown.
FACTS = np.dtype(
    [
        *((name, np.int64) for name in ("picture", "stem", "path_stem", "camera", "second")),
        *(("bias", np.float32), ("exposure", np.float32), ("is_bracket", bool), ("is_raw", bool)),
    ]
)
Facts = NDArray[np.void]


class Capture(NamedTuple):
    """A camera's name, which may be empty, its clock in seconds, and how it exposed the photo."""

    camera: str
    second: int
    bias: float = 0  # In stops.
    exposure: float = np.nan  # In stops, from the shutter, aperture and ISO.
    is_bracket: bool = False


def facts_of(picture: str | bytes, path: str | None, capture: Capture | None) -> tuple[float, ...]:
    """A row of FACTS. Photos with the same `picture` are copies, unless it is empty."""
    stem = path_stem = camera = NONE
    suffix = ""
    if path is not None:
        folder, name = os.path.split(path)
        name, suffix = os.path.splitext(name.casefold())  # noqa: PTH122 - a Path is slow to make
        stem, path_stem = _hash(name), _hash(f"{folder}/{name}")
    if capture:
        camera = _hash(capture.camera)
    taken = (capture or Capture("", NONE))[1:]
    same = _hash(picture) if picture else NONE
    return same, stem, path_stem, camera, *taken, suffix in RAW_SUFFIXES


class Sets:
    """Disjoint sets of rows. A set's leader stands for it when two sets are compared."""

    def __init__(self, count: int) -> None:
        self.parents, self.sizes = np.arange(count), np.ones(count, np.int32)

    def merge(self, kept: int, joined: int) -> None:
        """Merge two leaders' sets. Keep the larger one's, or a slow pan drags the leader along."""
        self.parents[joined] = kept
        self.sizes[kept] += self.sizes[joined]

    def leader(self, row: int) -> int:
        while (parent := int(self.parents[row])) != row:
            self.parents[row] = self.parents[parent]
            row = parent
        return row

    def leaders(self) -> Rows:
        leaders = self.parents
        while not np.array_equal(leaders, above := leaders[leaders]):
            leaders = above
        return leaders


class Shots(NamedTuple):
    """The leader of each row's group, and the (N, 2) links that were proposed, closest first."""

    leaders: Rows
    copies: Rows
    namesakes: Rows


def find_shots(signatures: Signatures, facts: Facts, groups: Sequence[str | None] = ()) -> Shots:
    """Group photos. Those that already have `groups` keep them, and those groups never merge.

    Copies join two groups only if their leaders are alike too, so a slow pan with no capture times
    does not become one group.
    """
    sets, is_new = Sets(len(facts)), np.ones(len(facts), bool)
    firsts: dict[str, int] = {}
    for row, group in enumerate(groups):
        if group is not None:
            sets.parents[row], is_new[row] = firsts.setdefault(group, row), False
    # By content, so that a store and a folder of the same photos get the same groups.
    order = np.argsort(np.fromiter((crc32(bytes(s)) for s in signatures), np.uint32), kind="stable")
    ranks = order.argsort()

    def join(one: int, other: int, threshold: float | None = None) -> None:
        pair = sets.leader(one), sets.leader(other)
        kept, joined = sorted(pair, key=lambda row: (is_new[row], -sets.sizes[row], ranks[row]))
        is_free = kept != joined and is_new[joined]
        if is_free and (threshold is None or similarity(*signatures[[kept, joined]]) >= threshold):
            sets.merge(kept, joined)

    def copies() -> Iterator[tuple[int, int]]:
        for first, *others in alike_in(facts, "picture"):
            for other in others:
                join(first, other)
                yield first, other
        ordered = signatures[order]
        for one, other, threshold in similar_pairs(ordered, np.flatnonzero(is_new[order])):
            join(order[one], order[other], 2 * threshold - 1)
            yield order[one], order[other]

    links = [np.fromiter(each, (np.intp, 2)) for each in (copies(), _namesakes(signatures, facts))]
    for one, other in links[1]:
        join(one, other)
    for one, other in _burst_frames(signatures, facts, order):
        join(one, other)
    return Shots(sets.leaders(), *links)


def group_photos(
    ids: Sequence[str], groups: Sequence[str | None], signatures: Signatures, facts: Facts
) -> list[str]:
    """Give each photo whose group is None that of its shot. A new group takes its lowest id."""
    leaders = find_shots(signatures, facts, groups).leaders.tolist()
    names = {leader: group for leader, group in zip(leaders, groups, strict=True) if group}
    for photo, leader in sorted(zip(ids, leaders, strict=True)):
        names.setdefault(leader, photo)
    return [names[leader] for leader in leaders]


def alike_in(facts: Facts, *fields: str) -> Iterator[list[int]]:
    """Sets of two or more rows that agree in these fields, the first of which is known."""
    rows = np.flatnonzero(facts[fields[0]] != NONE)
    rows = rows[np.lexsort([facts[field][rows] for field in fields])]
    changes = np.any([np.diff(facts[field][rows]) != 0 for field in fields], axis=0)
    edges = np.flatnonzero(np.r_[True, changes, True])
    for n in np.flatnonzero(np.diff(edges) > 1):
        yield rows[edges[n] : edges[n + 1]].tolist()


def in_capture_order(facts: Facts, rows: Rows) -> Rows:
    """Those of `rows` that have a capture time, by camera and then by time."""
    is_timed = facts["camera"] != NONE
    for same_time in alike_in(facts, "camera", "second"):
        is_timed[same_time] = len(same_time) <= MOST_FRAMES_A_SECOND
    rows = rows[is_timed[rows]]
    return rows[np.lexsort((facts["second"][rows], facts["camera"][rows]))]


def _namesakes(signatures: Signatures, facts: Facts) -> Iterator[tuple[int, int]]:
    """Files of one name in one folder, and a raw file's twin in another folder."""
    for rows in alike_in(facts, "path_stem"):
        for one, other in combinations(rows[:MOST_FRAMES_A_SECOND], 2):
            pair = facts[[one, other]]
            if pair["camera"].all():
                is_pair = np.ptp(pair["second"]) <= 1
            else:
                is_alike = likeness(signatures[one], signatures[other], SHIFT) >= BURST_LIKENESS
                is_pair = is_alike or pair["is_raw"].any()
            if is_pair:
                yield one, other
    for rows in alike_in(facts, "camera", "second", "stem"):
        if len(rows) == 2 and facts["is_raw"][rows].sum() == 1:
            yield rows[0], rows[1]


def _burst_frames(signatures: Signatures, facts: Facts, order: Rows) -> Iterator[tuple[int, int]]:
    """Like photos that one camera took within seconds of each other."""
    rows = in_capture_order(facts, order)
    cameras, seconds = facts["camera"][rows], facts["second"][rows]
    details_of = lru_cache(2 * EARLIER_FRAMES)(lambda n: details(signatures[rows[n]], SHIFT))
    for n in range(len(rows)):
        for earlier in range(n - 1, max(n - EARLIER_FRAMES, 0) - 1, -1):
            if cameras[earlier] != cameras[n] or seconds[n] - seconds[earlier] > BURST_SPAN:
                break
            if (details_of(earlier) * details_of(n)[::-1]).sum(axis=1).max() >= BURST_LIKENESS:
                yield rows[earlier], rows[n]


def _hash(text: str | bytes) -> int:
    content = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True)
