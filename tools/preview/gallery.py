"""The ranked gallery of scored photos: its pictures, its names, and what its script is given."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from decimal import ROUND_FLOOR, Decimal
from itertools import accumulate
from pathlib import Path
from typing import Any

from foveal.pipeline.metadata.choices import COLUMNS
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import say
from foveal.runtime.text import command, pluralize, printable, summarize_names
from foveal.tools.preview.ranking import Ranking, Unshown
from foveal.tools.preview.thumbnails import Thumbnail, make_thumbnails
from foveal.tools.score_files.changes import Changes, check_agree
from foveal.tools.score_files.exclusions import NAMES_SHOWN, Exclusions
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.row import Score
from foveal.train.builtin import DESCRIPTIONS

# A tar can only be read from its start, so thumbnails come from this many samples' containers.
MAX_SAMPLES_TO_READ = 20_000


class Names:
    """Names photos without the folder that they share, so that a page reveals no local path."""

    def __init__(self, paths: Collection[str]) -> None:
        prefix = os.path.commonprefix([path.replace(os.sep, "/") for path in paths])  # noqa: RUF071
        self.folder = prefix[: prefix.rfind("/") + 1]
        self._ends = Counter(end for p in paths if self._is_apart(p) for end in _ends(p))

    def shown(self, row: Score) -> str:
        name = self._short(str(row.path))
        return printable(name if row.key is None else f"{name}: {row.key}")

    def saved(self, row: Score) -> str:
        """The `path` in a file of choices. A relative one stays whole, to outlast new folders."""
        path = str(row.path)
        return printable(self._short(path) if "://" in path or Path(path).is_absolute() else path)

    def _is_apart(self, path: str) -> bool:
        """Whether the path is absolute, and has no folder in common with the others."""
        return self.folder in ("", "/") and os.path.isabs(path)  # noqa: PTH117 - for speed

    def _short(self, path: str) -> str:
        if not self._is_apart(path):
            return path[len(self.folder) :]
        return next((end for end in _ends(path) if self._ends[end] == 1), _ends(path)[-1])


def _ends(path: str) -> list[str]:
    """`c.jpg`, `b/c.jpg` and `a/b/c.jpg`, of `/a/b/c.jpg`."""
    return list(accumulate(reversed(Path(path).parts[1:]), lambda end, part: f"{part}/{end}"))


@dataclass(frozen=True)
class Gallery:
    """What gallery.html shows. `notes` say what it leaves out."""

    ranking: Ranking
    thumbnails: dict[Score, Thumbnail]
    notes: list[str]
    names: Names
    file: Path  # Of the scores.
    scale: str  # What the scores mean.
    score_command: str | None = None  # It writes that file, if that is still to do.

    @property
    def has_groups(self) -> bool:
        return len(self.ranking.groups) < len(self.ranking.scores)

    def figure(self, score: Score) -> str:
        """A score, rounded down so that it never seems to reach a threshold that drops it."""
        exponent = min(-2, int(self.ranking.bands[0].threshold.as_tuple().exponent) - 1)
        return f"{Decimal(repr(score.score)).quantize(Decimal(10) ** exponent, ROUND_FLOOR):f}"

    def data(self) -> dict[str, Any]:
        """What the page's script needs."""
        folder = shortened(Path(self.names.folder)) if "://" not in self.names.folder else ""
        words = {"scores": printable(command(self.file)), "folder": printable(command(folder))}
        return {**words, "columns": COLUMNS, "ranking": list(self._entries())}

    def _entries(self) -> Iterator[dict[str, Any]]:
        """A photo's `id` is the place of its card, and its `rank` its place among the originals."""
        shown = (score for group in self.ranking.shown for score in group.photos)
        ids = {score: number for number, score in enumerate(shown)}
        groups = filter(None, (group.members for group in self.ranking.shown))
        ranks = {score: rank for members in groups for rank, score in enumerate(members.ranked())}
        for item in self.ranking.in_order():
            if isinstance(item, Unshown):
                yield asdict(item)
                continue
            yield {
                "id": ids[item],
                "score": item.score,
                "rank": ranks.get(item),
                "path": self.names.saved(item),
                "key": printable(item.key or ""),
                "fingerprint": item.fingerprint,
                "group": item.group and printable(item.group),
                "large": self.thumbnails[item].large,
                "crop": self.thumbnails[item].crop,
            }


def make_gallery(
    rows: Iterable[Score],
    room: int,
    file: Path,
    find: Find = str,
    changes: Changes | None = None,
) -> Gallery:
    """Rank these scores, and make thumbnails of at most `room` of them."""
    distinct: dict[tuple[str | None, str | None], Score] = {}  # As `foveal select` counts them.
    unscored = []
    for row in rows:
        if row.score is None:
            unscored.append(row)
        else:
            check_agree(distinct.setdefault((row.path, row.key), row), row, file)
    if not distinct:
        raise FovealError(f"{file} holds no score. Give a file that `foveal score --out` wrote.")
    exclusions = Exclusions(find)
    scores = list(filter(exclusions.allows, distinct.values()))
    for note in exclusions.notes():
        say(note)
    if not scores:
        raise FovealError(f"Every photo in {file} is left out, so there is nothing to show.")

    sizes = Counter(score.path for score in scores if score.key is not None)
    starts = zip(sizes, accumulate(sizes.values(), initial=0), strict=False)
    unread = {path for path, start in starts if start >= MAX_SAMPLES_TO_READ}
    ranking = Ranking(scores, room, lambda score: score.path not in unread, find)
    shown = [score for group in ranking.shown for score in group.photos]
    groups = filter(None, (group.members for group in ranking.shown))
    spots = {score: spot for members in groups for score, spot in members.spots().items()}
    thumbnails = make_thumbnails(shown, spots, find, changes)
    names = Names({str(row.path) for row in (*distinct.values(), *unscored)})

    notes = []
    if len(shown) < len(scores):
        more = "For more, raise --thumbnails."
        if unread:
            read = len(sizes) - len(unread)
            more = f"They come from the first {read:,} of {len(sizes):,} tars or Parquet files."
        notes.append(
            f"The gallery shows {len(shown):,} of {len(scores):,} photos: the best, and the lowest "
            f"that each threshold keeps. {more} The histogram and the counts cover them all."
        )
    if unscored:
        listed = summarize_names(list(map(names.shown, unscored)), NAMES_SHOWN)
        notes.append(f"Left out {pluralize(len(unscored), 'photo')} with no score: {listed}.")
    for note in notes:
        say(note)
    notes += exclusions.notes(with_names=False)  # A page that is shared reveals no local path.
    if failed := sum(thumbnails[score].url is None for score in shown):
        notes.append(
            f"There is no thumbnail for {pluralize(failed, 'photo')}. The gallery says why."
        )
    scale = DESCRIPTIONS.get(scores[0].model or "", "on the scale of the model's own labels")
    return Gallery(ranking, thumbnails, notes, names, file, scale)


def shortened(path: Path) -> Path:
    """A path for a command in the page: from the current folder, or else only its name."""
    if not path.is_absolute():
        return path
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else Path(path.name)
