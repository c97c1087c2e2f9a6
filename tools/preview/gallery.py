"""The ranked gallery of scored photos: its thumbnails, its names and the commands that it shows."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import say
from foveal.runtime.text import command, pluralize
from foveal.tools.preview.ranking import Band, Ranking
from foveal.tools.preview.thumbnails import Thumbnail, make_thumbnails
from foveal.tools.score_files.changes import Changes, check_agree
from foveal.tools.score_files.exclusions import Exclusions
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.row import Score

# A tar can only be read from its start, so thumbnails come from this many samples' containers.
MAX_SAMPLES_TO_READ = 20_000


@dataclass(frozen=True)
class Gallery:
    """What gallery.html shows. `notes` say what it leaves out."""

    ranking: Ranking
    thumbnails: dict[Score, Thumbnail]
    notes: list[str]
    folder: str  # Every name is shown from here, so that a shared page reveals no local path.
    file: Path  # Of the scores.
    score_command: str | None = None  # It writes that file, if that is still to do.

    @property
    def has_groups(self) -> bool:
        return len(self.ranking.groups) < len(self.ranking.scores)

    @property
    def digits(self) -> int:
        """Enough decimals to tell scores apart between two thresholds."""
        return max(2, 1 - int(self.ranking.bands[0].threshold.as_tuple().exponent))

    def name(self, score: Score) -> str:
        name = str(score.path).removeprefix(self.folder)
        if self.folder in ("", "/") and os.path.isabs(str(score.path)):  # noqa: PTH117
            name = Path(name).name  # The photos have no folder in common.
        return name if score.key is None else f"{name}: {score.key}"

    def share(self, count: int) -> str:
        """A percentage of all the photos. It is rounded down, so that 100% means every one."""
        tenths = 1000 * count // len(self.ranking.scores)
        return f"{tenths / 10:.1f}%" if tenths else "<0.1%"

    def select_command(self, band: Band) -> str:
        threshold = f"{band.threshold:f}"
        return command("foveal", "select", self.file, "--min-score", threshold, "--out", "selected")


def make_gallery(
    rows: Iterable[Score],
    room: int,
    file: Path,
    find: Find = str,
    changes: Changes | None = None,
) -> Gallery:
    """Rank these scores, and make thumbnails of at most `room` of them."""
    distinct: dict[tuple[str | None, str | None], Score] = {}  # As `foveal select` counts them.
    unscored = 0
    for row in rows:
        if row.score is None:
            unscored += 1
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
    shown = [score for group in ranking.groups for score in group.shown]
    thumbnails = make_thumbnails(shown, find, changes)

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
        notes.append(f"Left out {pluralize(unscored, 'photo')} that could not be scored.")
    for note in notes:
        say(note)
    notes += exclusions.notes(with_names=False)  # A page that is shared reveals no local path.
    if failed := sum(thumbnails[score].url is None for score in shown):
        notes.append(
            f"There is no thumbnail for {pluralize(failed, 'photo')}. The gallery says why."
        )
    prefix = os.path.commonprefix([str(score.path) for score in shown])  # noqa: RUF071
    return Gallery(ranking, thumbnails, notes, prefix[: prefix.rfind("/") + 1], file)


def shortened(path: Path) -> Path:
    """A path for a command in the page: from the current folder, or else only its name."""
    if not path.is_absolute():
        return path
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else Path(path.name)
