"""The steps of `foveal stars`: rank the photos, update their sidecars, and say what was done."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.pipeline.datasets.stars import CERTAIN, THREADS, UNRATED, Rating, RatingReader, Tally
from foveal.pipeline.listing import find_photos
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import progress, say, show, show_table, warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.runtime.threads import map_ahead
from foveal.tools.scoring.score_file import ScoredFiles, read_scores
from foveal.tools.stars.sidecars import check_writable, plan_sidecars, write_sidecar


class Outcome(NamedTuple):
    rating: Rating  # Before the command.
    written: list[Path]
    failed: list[str]


def give_stars(
    scores_file: Path, percentiles: Sequence[float], one_star: str | None, dry_run: bool
) -> None:
    """Give stars to each scored photo that a person has not rated."""
    scores, reader = _photo_scores(scores_file), RatingReader(one_star)
    stars = dict(zip(scores, stars_by_rank(list(scores.values()), percentiles), strict=True))

    def update(photo: Path) -> Outcome:
        metadata = reader.read(photo)
        outcome = Outcome(metadata.rating, [], [])
        for path, content in plan_sidecars(photo, metadata, stars[photo]).items():
            try:
                check_writable(path)
                if not dry_run:
                    write_sidecar(path, content, photo)
                outcome.written.append(path)
            except OSError as error:
                outcome.failed.append(f"{path} ({error.strerror})")
        return outcome

    tally, starred, written = Tally(), defaultdict(list), 0
    failed: list[str] = []
    with progress("Giving stars", len(scores)) as advance:
        for photo, outcome in zip(scores, map_ahead(update, scores, THREADS, 100), strict=True):
            tally.add(photo, outcome.rating)
            is_unrated = outcome.rating.kind in UNRATED
            if is_unrated and not outcome.failed:
                starred[stars[photo]].append(scores[photo])
            for path in outcome.written if dry_run else ():
                show(f"{pluralize(stars[photo], 'star') if is_unrated else 'yours':9}{path}")
            written += len(outcome.written)
            failed += outcome.failed
            advance(1)

    if rows := [(n, len(s), f"{min(s):.3f} to {max(s):.3f}") for n, s in starred.items()]:
        show_table(("Stars", "Photos", "Scores"), sorted(rows, reverse=True))
    show(f"{'Would write' if dry_run else 'Wrote'} {pluralize(written, 'sidecar')}.")
    if kept := tally.counts(*CERTAIN):
        show(f"Kept the ratings of {kept}.")
    for line in tally.doubts():
        warn(f"Left alone {line}")
    if failed:
        count, names = pluralize(len(failed), "sidecar"), summarize_names(failed, 20)
        raise FovealError(f"Cannot write {count}: {names}. Fix that, and run the command again.")


def stars_by_rank(scores: Sequence[float], percentiles: Sequence[float]) -> list[int]:
    """One star, and one more for each percentile that a score reaches. Ties share their rank."""
    ordered = np.sort(scores)
    ranks = ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")
    return (1 + np.searchsorted(percentiles, 50 * ranks / len(scores), "right")).tolist()


def _photo_scores(scores_file: Path) -> dict[Path, float]:
    """The score of each photo that can have a sidecar. The other rows are named."""
    files, left_out = ScoredFiles(scores_file), defaultdict(list)
    photos: dict[str, tuple[Path, float]] = {}
    for row in read_scores(scores_file):
        path = files.find(str(row.path))
        if row.score is None:
            left_out["with no score"].append(str(path))
        elif row.key is not None or not isinstance(path, Path):
            left_out["inside a tar, a Parquet file or a bucket"].append(str(row.key or path))
        elif not os.path.isfile(path):  # noqa: PTH113 - it never raises
            left_out["with no file"].append(str(path))
        elif not find_photos(path.parent, [path.name]):
            left_out["with a file that is not a photo"].append(str(path))
        else:
            place = str(path.parent.resolve() / path.name)
            if photos.setdefault(place, (path, row.score))[1] != row.score:
                raise FovealError(f"{scores_file} has two scores for {path}. Keep one.")
    for reason, names in left_out.items():
        say(f"Left out {pluralize(len(names), 'row')} {reason}: {summarize_names(names)}.")
    if not photos:
        raise FovealError(
            f"{scores_file} scores no photo that is a file here. Score the photos' folder again."
        )
    return dict(photos.values())
