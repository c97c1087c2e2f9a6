"""The steps of `foveal stars`: rank the photos, update their sidecars, and say what was done."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.pipeline.metadata.choices import REJECT, Chosen, match_choices, read_choices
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
from foveal.tools.stars import adobe, darktable, sidecars
from foveal.tools.stars.ranks import stars_of

CLAIMABLE = (Kind.FOVEAL, Kind.STALE, Kind.DEFAULT)
Plan = Callable[[Path, Metadata], dict[Path, bytes]]


class Outcome(NamedTuple):
    rating: Rating  # Before the command.
    written: list[Path]
    failed: list[str]
    is_unsaved: bool
    adobe_reads: bool


class Writer:
    """Writes photos' sidecars, and accounts for those that it does not write."""

    def __init__(
        self, one_star: str | None, darktable_library: str | None, dry_run: bool, for_adobe: bool
    ) -> None:
        self.reader, self.dry_run, self._for_adobe = RatingReader(one_star), dry_run, for_adobe
        self._darktable = darktable.Darktable(darktable_library, one_star)
        self._written = 0
        self._failed: list[str] = []
        self._unsaved: list[str] = []
        self._unseen: list[str] = []

    def run(self, photos: Collection[Path], plan: Plan) -> Iterator[tuple[Path, Outcome]]:
        outcomes = map_ahead(lambda photo: self._update(photo, plan), photos, THREADS, 100)
        with progress("Giving stars", len(photos)) as advance:
            for photo, outcome in zip(photos, outcomes, strict=True):
                self._written += len(outcome.written)
                self._failed += outcome.failed
                if outcome.is_unsaved:
                    self._unsaved.append(str(photo))
                if self._for_adobe and not outcome.adobe_reads:
                    self._unseen.append(str(photo))
                yield photo, outcome
                advance(1)

    def finish(self) -> None:
        show(f"{'Would write' if self.dry_run else 'Wrote'} {pluralize(self._written, 'sidecar')}.")
        if self._written:
            say(f"{darktable.CAUTION} {adobe.CAUTION}" if self._for_adobe else darktable.CAUTION)
        if self._unseen:
            count, names = pluralize(len(self._unseen), "photo"), summarize_names(self._unseen)
            warn(f"{adobe.UNSEEN} photo.xmp. So they will not show the stars of {count}: {names}.")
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
        adobes = adobe.with_sidecar(photo, metadata, self.reader.namesakes(photo), self._for_adobe)
        contents = plan(photo, adobes or metadata)
        outcome = Outcome(metadata.rating, [], [], bool(contents) and is_unsaved, bool(adobes))
        if outcome.is_unsaved:
            return outcome
        for path, content in contents.items():
            try:
                sidecars.check_writable(path)
                if not self.dry_run:
                    sidecars.write_sidecar(path, content, photo)
                outcome.written.append(path)
            except OSError as error:
                outcome.failed.append(f"{path} ({error.strerror})")
        return outcome


def give_stars(
    scores_file: Path,
    choices_file: Path | None,
    percentiles: Sequence[float],
    allow_changed: bool,
    writer: Writer,
) -> None:
    """Give each scored photo the rating that the person chose, or else stars if it has none."""
    files = ScoredFiles(scores_file)
    photos = _photo_rows(scores_file, files)
    Changes(scores_file, allow_changed).check_files(photos.values())
    choices = _read_choices(choices_file, photos) if choices_file else {}
    stars = stars_of(photos, choices, percentiles, files.resolve)
    chosen = {p: n for p, c in choices.items() if (n := -1 if c.choice == REJECT else c.rating)}
    taken: set[Path] = set()

    def plan(photo: Path, metadata: Metadata) -> dict[Path, bytes]:
        if photo in chosen and sidecars.takes_choice(metadata, chosen[photo]):
            taken.add(photo)
            return sidecars.plan_choice(photo, metadata, chosen[photo])
        if photo in choices and metadata.is_rejected_by_choice:
            taken.add(photo)
            return sidecars.plan_undo(photo, metadata, stars[photo])
        return sidecars.plan_sidecars(photo, metadata, stars[photo])

    tally, starred, obeyed, overruled = Tally(), defaultdict(list), 0, []
    for photo, outcome in writer.run(photos, plan):
        is_done, label = not (outcome.failed or outcome.is_unsaved), "yours"
        if photo in taken:
            obeyed += is_done
        else:
            tally.add(photo, outcome.rating)
            if photo in chosen and chosen[photo] != outcome.rating.stars:
                overruled.append(str(photo))
            if outcome.rating.kind in UNRATED and is_done:
                starred[stars[photo]].append(photos[photo].score or 0)
                label = pluralize(stars[photo], "star")
        if writer.dry_run:
            for path in outcome.written:
                show(f"{label:9}{path}")

    if rows := [(n, len(s), f"{min(s):.3f} to {max(s):.3f}") for n, s in starred.items()]:
        show_table(("Stars", "Photos", "Scores"), sorted(rows, reverse=True))
    if obeyed:
        show(f"Followed your choices for {pluralize(obeyed, 'photo')}.")
    if overruled:
        count, names = pluralize(len(overruled), "photo"), summarize_names(overruled, 20)
        warn(f"Did not follow your choices for {count} rated elsewhere: {names}. Rate them there.")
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
    for photo, outcome in writer.run(claimed, sidecars.plan_claim):
        if outcome.written:
            show(f"{pluralize(int(outcome.rating.stars or 0), 'star'):9}{photo}")
    writer.finish()


def _read_choices(file: Path, photos: dict[Path, Score]) -> dict[Path, Chosen]:
    names = ((str(row.path), None, row.fingerprint) for row in photos.values())
    found = match_choices(read_choices(file), names)
    return {photo: c for photo, row in photos.items() if (c := found.get((str(row.path), None)))}


def _unfit(path: Path) -> str | None:
    """Why a path can have no sidecar, in words that complete "3 rows ..."."""
    if not os.path.isfile(path):  # noqa: PTH113 - it never raises
        return "with no file"
    place = path.parent.resolve() / path.name
    if program_folder(place) or LIBRARY.search(place.as_posix()):
        return "inside a photo program's library or cache"
    return None if find_photos(path.parent, [path.name]) else "with a file that is not a photo"


def _photo_rows(scores_file: Path, files: ScoredFiles) -> dict[Path, Score]:
    """The row of each photo that can have a sidecar. The other rows are named."""
    left_out = defaultdict(list)
    rows: dict[Path, Score] = {}
    photos: dict[Path, Score] = {}
    for row in read_scores(scores_file):
        path = locate(files.resolve(str(row.path)))
        if row.score is None:
            left_out["with no score"].append(str(path))
        elif row.key is not None or not isinstance(path, Path):
            left_out["inside a tar, a Parquet file or a bucket"].append(str(row.key or path))
        elif reason := _unfit(path):
            left_out[reason].append(str(path))
        elif (first := rows.setdefault(path.parent.resolve() / path.name, row)) is row:
            photos[path] = row
        elif disagree(first, row):
            raise FovealError(f"{scores_file} has two scores for {path}. Keep one.")
    for reason, names in left_out.items():
        say(f"Left out {pluralize(len(names), 'row')} {reason}: {summarize_names(names)}.")
    if not photos:
        raise FovealError(
            f"{scores_file} scores no photo that is a file here. Score the photos' folder again."
        )
    return photos
