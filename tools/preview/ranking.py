"""Ranks scored photos between round thresholds, and chooses those that a gallery has room for."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, count, zip_longest
from math import floor

from foveal.tools.score_files.keepers import Members
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.row import Score

MIN_THRESHOLDS, MAX_THRESHOLDS = 6, 25
PHOTOS_PER_THRESHOLD = 6  # With fewer, the gallery would be more lines than photos.
SHARE_FOR_BEST = 0.25  # Of the room in a gallery that cannot show every photo.
MAX_OF_GROUP = 6  # In such a gallery, so that one long burst does not fill it.


@dataclass
class Group:
    """Photos that share a `group`, or one photo that has none, from the highest score down."""

    photos: list[Score]
    shown: list[Score] = field(default_factory=list)
    best: Score | None = None  # What `--best-of-group` keeps, if there are several photos.


@dataclass
class Band:
    """A threshold, and the photos between it and the next one up.

    A group belongs to the band of its highest score.
    """

    threshold: Decimal
    photos: int = 0
    groups: list[Group] = field(default_factory=list)
    # What `foveal select --min-score` keeps, without `--best-of-group` and with it.
    keeps: int = 0
    keeps_groups: int = 0

    def with_gaps(self) -> Iterator[Group | int]:
        """The groups that are shown, and between them the counts of photos that are not."""
        gap = 0
        for group in self.groups:
            if group.shown:
                yield from (gap, group) if gap else (group,)
                gap = 0
            gap += len(group.photos) - len(group.shown)
        if gap:
            yield gap


def value(score: Score) -> float:
    assert score.score is not None
    return score.score


class Ranking:
    """Scored photos in `bands`, from the highest threshold down.

    At most `room` are shown, of those that it `can_show`. `find` says where a score's `path` leads.
    """

    def __init__(
        self,
        scores: Iterable[Score],
        room: int,
        can_show: Callable[[Score], bool] = bool,
        find: Find = str,
    ) -> None:
        self.scores = sorted(scores, key=value, reverse=True)
        most = min(max(len(self.scores) // PHOTOS_PER_THRESHOLD, MIN_THRESHOLDS), MAX_THRESHOLDS)
        thresholds = _round_thresholds(value(self.scores[-1]), value(self.scores[0]), most)
        self._edges = list(map(float, thresholds))
        self.bands = [Band(threshold) for threshold in reversed(thresholds)]

        members: dict[str, list[Score]] = defaultdict(list)
        self.groups: list[Group] = []
        for score in self.scores:
            band = self.bands[self.band_of(score)]
            band.photos += 1
            photos = [] if score.group is None else members[score.group]
            if not photos:
                self.groups.append(Group(photos))
                band.groups.append(self.groups[-1])
            photos.append(score)

        originals = Counter[int]()  # A copy that outscores its original does not keep a group.
        for group in self.groups:
            highest: Score | None = group.photos[0]
            if len(group.photos) > 1:
                choice = Members(group.photos, find)
                group.best, highest = choice.best(), choice.highest()
            originals[self.band_of(highest or group.photos[0])] += 1

        keeps = keeps_groups = 0
        for number, band in enumerate(self.bands):
            band.keeps = keeps = keeps + band.photos
            band.keeps_groups = keeps_groups = keeps_groups + originals[number]
        self._choose(room, can_show)

    def band_of(self, score: Score) -> int:
        """The index of the highest threshold that keeps this photo."""
        return len(self._edges) - bisect_right(self._edges, value(score))

    def _choose(self, room: int, can_show: Callable[[Score], bool]) -> None:
        """Show the best photos, then the lowest that each threshold keeps, by turns."""
        all_fit = len(self.scores) <= room

        def showable(groups: Iterable[Group]) -> Iterator[Group]:
            return (group for group in groups if can_show(group.photos[0]))

        def fill(groups: Iterable[Group], room: int) -> int:
            """Return the room that is left."""
            for group in groups:
                if not room:
                    break
                if not group.shown:
                    group.shown = (
                        group.photos if all_fit else group.photos[: min(MAX_OF_GROUP, room)]
                    )
                    room -= len(group.shown)
            return room

        for_best = room if all_fit else max(1, int(SHARE_FOR_BEST * room))
        room -= for_best - fill(showable(self.groups), for_best)
        turns = zip_longest(*(showable(reversed(band.groups)) for band in reversed(self.bands)))
        fill(filter(None, chain.from_iterable(turns)), room)


def _round_thresholds(low: float, high: float, most: int) -> list[Decimal]:
    """Even steps of 1, 2 or 5 in some decimal place, in rising order. The first keeps everything.

    They are decimals, so that the number in a command is the one that was counted with.
    """
    steps = (Decimal(digit).scaleb(power) for power in count(-4) for digit in (1, 2, 5))
    for step in steps:
        first, last = (floor(Decimal(repr(end)) / step) for end in (low, high))
        if last - first < most:
            break
    return [multiple * step for multiple in range(first, last + 1)]
