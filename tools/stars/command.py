"""The steps of `foveal stars`: rank the photos, update their sidecars, and say what was done."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.pipeline.metadata.stars import (
    CERTAIN,
    THREADS,
    UNRATED,
    Kind,
    Metadata,
    Rating,
    RatingReader,
    Tally,
)
from foveal.pipeline.photos.listing import LIBRARY, find_photos, program_folder
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import locate
from foveal.runtime.terminal import progress, say, show, show_table, warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.runtime.threads import map_ahead
from foveal.tools.score_files.changes import Changes, disagree
from foveal.tools.score_files.reader import ScoredFiles, read_scores
from foveal.tools.score_files.row import Score
from foveal.tools.stars import darktable
from foveal.tools.stars.sidecars import check_writable, plan_claim, plan_sidecars, write_sidecar

CLAIMABLE = (Kind.FOVEAL, Kind.STALE, Kind.DEFAULT)
Plan = Callable[[Path, Metadata], dict[Path, bytes]]


class Outcome(NamedTuple):
    rating: Rating  # Before the command.
    written: list[Path]
    failed: list[str]
    is_unsaved: bool


class Writer:
    """Writes photos' sidecars, and accounts for those that it does not write."""

    def __init__(self, one_star: str | None, darktable_library: str | None, dry_run: bool) -> None:
        self.reader, self.dry_run = RatingReader(one_star), dry_run
        self._darktable = darktable.Darktable(darktable_library, one_star)
        self._written = 0
        self._failed: list[str] = []
        self._unsaved: list[str] = []

    def run(self, photos: Collection[Path], plan: Plan) -> Iterator[tuple[Path, Outcome]]:
        outcomes = map_ahead(lambda photo: self._update(photo, plan), photos, THREADS, 100)
        with progress("Giving stars", len(photos)) as advance:
            for photo, outcome in zip(photos, outcomes, strict=True):
                self._written += len(outcome.written)
                self._failed += outcome.failed
                if outcome.is_unsaved:
                    self._unsaved.append(str(photo))
                yield photo, outcome
                advance(1)

    def finish(self) -> None:
        show(f"{'Would write' if self.dry_run else 'Wrote'} {pluralize(self._written, 'sidecar')}.")
        if self._written:
            say(darktable.CAUTION)
        if self._unsaved:
            count, names = pluralize(len(self._unsaved), "photo"), summarize_names(self._unsaved)
            warn(f"Left alone {count} {darktable.UNSAVED}: {names}. {darktable.ADVICE}")
        if failed := self._failed:
            count, names = pluralize(len(failed), "sidecar"), summarize_names(failed, 20)
            raise FovealError(
                f"Cannot write {count}: {names}. Fix that, and run the command again."
            )

    def _update(self, photo: Path, plan: Plan) -> Outcome:
        metadata = self.reader.read(photo)
        is_unsaved = self._darktable.has_unsaved(photo, metadata)  # First, as `plan` edits the XMP.
        contents = plan(photo, metadata)
        if contents and is_unsaved:
            return Outcome(metadata.rating, [], [], is_unsaved=True)
        outcome = Outcome(metadata.rating, [], [], is_unsaved=False)
        for path, content in contents.items():
            try:
                check_writable(path)
                if not self.dry_run:
                    write_sidecar(path, content, photo)
                outcome.written.append(path)
            except OSError as error:
                outcome.failed.append(f"{path} ({error.strerror})")
        return outcome


def give_stars(
    scores_file: Path, percentiles: Sequence[float], allow_changed: bool, writer: Writer
) -> None:
    """Give stars to each scored photo that a person has not rated."""
    scores = _photo_scores(scores_file, allow_changed)
    stars = dict(zip(scores, stars_by_rank(list(scores.values()), percentiles), strict=True))
    tally, starred = Tally(), defaultdict(list)
    for photo, outcome in writer.run(scores, lambda p, found: plan_sidecars(p, found, stars[p])):
        tally.add(photo, outcome.rating)
        is_unrated = outcome.rating.kind in UNRATED
        if is_unrated and not (outcome.failed or outcome.is_unsaved):
            starred[stars[photo]].append(scores[photo])
        if writer.dry_run:
            for path in outcome.written:
                show(f"{pluralize(stars[photo], 'star') if is_unrated else 'yours':9}{path}")

    if rows := [(n, len(s), f"{min(s):.3f} to {max(s):.3f}") for n, s in starred.items()]:
        show_table(("Stars", "Photos", "Scores"), sorted(rows, reverse=True))
    if kept := tally.counts(*CERTAIN):
        show(f"Kept the ratings of {kept}.")
    for line in tally.doubts():
        warn(f"Left alone {line}")
    writer.finish()


def claim_stars(photos: Sequence[Path], writer: Writer) -> None:
    """Make the stars that these photos show the person's. If one has none, nothing is written."""
    claimed = []
    for photo in dict.fromkeys(photos):
        if reason := _unfit(photo):
            raise FovealError(f"Cannot claim {photo}, a path {reason}. Give --claim photos only.")
        kind, stars, _ = writer.reader.read(photo).rating
        if kind in CLAIMABLE and stars and stars > 0:
            claimed.append(photo)
        elif kind is not Kind.STARS:
            raise FovealError(f"Cannot claim {photo}, a photo {kind.value}. Leave it out.")
    for photo, outcome in writer.run(claimed, plan_claim):
        if outcome.written:
            show(f"{pluralize(int(outcome.rating.stars or 0), 'star'):9}{photo}")
    writer.finish()


def stars_by_rank(scores: Sequence[float], percentiles: Sequence[float]) -> list[int]:
    """One star, and one more for each percentile that a score reaches. Ties share their rank."""
    ordered = np.sort(scores)
    ranks = ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")
    return (1 + np.searchsorted(percentiles, 50 * ranks / len(scores), "right")).tolist()


def _unfit(path: Path) -> str | None:
    """Why a path can have no sidecar, in words that complete "3 rows ..."."""
    if not os.path.isfile(path):  # noqa: PTH113 - it never raises
        return "with no file"
    place = path.parent.resolve() / path.name
    if program_folder(place) or LIBRARY.search(place.as_posix()):
        return "inside a photo program's library or cache"
    return None if find_photos(path.parent, [path.name]) else "with a file that is not a photo"


def _photo_scores(scores_file: Path, allow_changed: bool) -> dict[Path, float]:
    """The score of each photo that can have a sidecar. The other rows are named."""
    files, left_out = ScoredFiles(scores_file), defaultdict(list)
    rows: dict[Path, Score] = {}
    scores: dict[Path, float] = {}
    for row in read_scores(scores_file):
        path = locate(files.resolve(str(row.path)))
        if row.score is None:
            left_out["with no score"].append(str(path))
        elif row.key is not None or not isinstance(path, Path):
            left_out["inside a tar, a Parquet file or a bucket"].append(str(row.key or path))
        elif reason := _unfit(path):
            left_out[reason].append(str(path))
        elif (first := rows.setdefault(path.parent.resolve() / path.name, row)) is row:
            scores[path] = row.score
        elif disagree(first, row):
            raise FovealError(f"{scores_file} has two scores for {path}. Keep one.")
    for reason, names in left_out.items():
        say(f"Left out {pluralize(len(names), 'row')} {reason}: {summarize_names(names)}.")
    if not scores:
        raise FovealError(
            f"{scores_file} scores no photo that is a file here. Score the photos' folder again."
        )
    Changes(scores_file, allow_changed).check_files(rows.values())
    return scores
