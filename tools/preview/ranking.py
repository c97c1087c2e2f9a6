"""Ranks scored photos between round thresholds, and chooses those that a gallery has room for."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, count, groupby, zip_longest
from math import floor

from foveal.tools.score_files.keepers import Members
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.row import Score

MAX_THRESHOLDS = 25
SHARE_FOR_BEST = 0.25  # Of the room in a gallery that cannot show every photo.
MAX_OF_GROUP = 100  # In such a gallery, so that one long burst does not fill it.


@dataclass
class Group:
    """Photos that share a `group`, or one photo that has none, from the highest score down.

    It is shown whole or not at all, so that a person who picks its best has seen every frame.
    """

    photos: list[Score]
    members: Members | None = None  # If there are several photos.
    is_shown: bool = False


@dataclass
class Band:
    """A threshold, and the photos between it and the next one up.

    A group belongs to the band of its highest score.
    """

    threshold: Decimal
    photos: int = 0
    groups: list[Group] = field(default_factory=list)


@dataclass
class Unshown:
    """Photos of one band that follow each other in the ranking, and are only counted."""

    score: float
    photos: int
    best: int  # How many stand for their groups under `--best-of-group --top`.
    highest: int  # Likewise under `--best-of-group --min-score`.


def value(score: Score) -> float:
    assert score.score is not None
    return score.score


class Ranking:
    """Scored photos in `bands`, from the highest threshold down.

    At most `room` are shown, of those that it `can_show`. `find` says where a score's `path` leads.
    """

    def __init__(
        self,
        scores: list[Score],
        room: int,
        can_show: Callable[[Score], bool] = bool,
        find: Find = str,
    ) -> None:
        self.scores = sorted(scores, key=value, reverse=True)
        thresholds = _round_thresholds(value(self.scores[-1]), value(self.scores[0]))
        self._edges = list(map(float, thresholds))
        self.bands = [Band(threshold) for threshold in reversed(thresholds)]

        rows: dict[str | None, list[Score]] = defaultdict(list)  # In the order that `select` has.
        for score in scores:
            rows[score.group].append(score)
        self.groups: list[Group] = []
        for score in self.scores:
            band = self.bands[self.band_of(score)]
            band.photos += 1
            if photos := [score] if score.group is None else rows.pop(score.group, None):
                members = Members(photos, find) if len(photos) > 1 else None
                self.groups.append(Group(sorted(photos, key=value, reverse=True), members))
                band.groups.append(self.groups[-1])
        self._choose(room, can_show)
        self.shown = [group for group in self.groups if group.is_shown]

    def band_of(self, score: Score) -> int:
        """The index of the highest threshold that keeps this photo."""
        return len(self._edges) - bisect_right(self._edges, value(score))

    def with_gaps(self) -> Iterator[Group | int]:
        """The groups that are shown, and between them the counts of photos that are not."""
        for is_shown, run in groupby(self.groups, lambda group: group.is_shown):
            groups = list(run)
            yield from groups if is_shown else [sum(len(group.photos) for group in groups)]

    def in_order(self) -> Iterator[Score | Unshown]:
        """Every photo in the order that `foveal select` takes them, in a list of bounded length."""
        shown = {score for group in self.shown for score in group.photos}
        alike = groupby(self.scores, lambda score: (score in shown, self.band_of(score)))
        runs = [list(run) for _, run in alike]
        run_of = {score: number for number, run in enumerate(runs) for score in run}
        best, highest = Counter[int](), Counter[int]()
        for group in (group for group in self.groups if not group.is_shown):
            first, members = group.photos[0], group.members
            if run_of[first] == run_of[group.photos[-1]]:
                members = None  # Its best would change no count, and is slow to find.
            best[run_of[members.best() if members else first]] += 1
            highest[run_of[members.highest() if members else first]] += 1
        for number, run in enumerate(runs):
            if run[0] in shown:
                yield from run
            else:
                yield Unshown(value(run[0]), len(run), best[number], highest[number])

    def _choose(self, room: int, can_show: Callable[[Score], bool]) -> None:
        """Show the best photos, then the lowest that each threshold keeps, by turns."""
        all_fit = len(self.scores) <= room
        largest = room if all_fit else MAX_OF_GROUP

        def showable(groups: Iterable[Group]) -> Iterator[Group]:
            return (g for g in groups if len(g.photos) <= largest and all(map(can_show, g.photos)))

        def fill(groups: Iterable[Group], room: int, until: int) -> int:
            """Show groups `until` this much room is left, and return the room that is."""
            for group in groups:
                if room <= until:
                    break
                if not group.is_shown and len(group.photos) <= room:
                    group.is_shown = True
                    room -= len(group.photos)
            return room

        room = fill(showable(self.groups), room, 0 if all_fit else int((1 - SHARE_FOR_BEST) * room))
        turns = zip_longest(*(showable(reversed(band.groups)) for band in reversed(self.bands)))
        fill(filter(None, chain.from_iterable(turns)), room, 0)


def _round_thresholds(low: float, high: float) -> list[Decimal]:
    """Even steps of 1, 2 or 5 in some decimal place, in rising order. The first keeps everything.

    They are decimals, so that the number in a command is the one that was counted with.
    """
    steps = (Decimal(digit).scaleb(power) for power in count(-4) for digit in (1, 2, 5))
    for step in steps:
        first, last = (floor(Decimal(repr(end)) / step) for end in (low, high))
        if last - first < MAX_THRESHOLDS:
            break
    return [multiple * step for multiple in range(first, last + 1)]
