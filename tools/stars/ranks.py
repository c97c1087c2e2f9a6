"""Turns scores into stars. A burst counts as one shot, and only its best frame gets its stars."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from foveal.pipeline.metadata.choices import KEEP, Chosen
from foveal.runtime.terminal import progress
from foveal.tools.score_files.exclusions import Exclusions
from foveal.tools.score_files.keepers import Members
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.row import Score


def stars_by_rank(
    scores: Sequence[float], percentiles: Sequence[float], among: Sequence[float] = ()
) -> list[int]:
    """One star, and one more for each percentile that a score reaches. Ties share their rank."""
    ordered = np.sort(among or scores)
    ranks = ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")
    return (1 + np.searchsorted(percentiles, 50 * ranks / len(ordered), "right")).tolist()


def stars_of(
    rows: Mapping[Path, Score],
    choices: Mapping[Path, Chosen],
    percentiles: Sequence[float],
    find: Find,
) -> dict[Path, int]:
    """A group's best gets the stars of the group's highest score, and its other frames fewer."""
    shots: dict[object, list[Path]] = defaultdict(list)
    for photo, row in rows.items():
        shots[row.group or photo].append(photo)
    scores = {photo: row.score or 0 for photo, row in rows.items()}
    highest = [max(scores[photo] for photo in shot) for shot in shots.values()]
    stars = dict(zip(rows, stars_by_rank([*scores.values()], percentiles, highest), strict=True))
    groups = [shot for shot in shots.values() if len(shot) > 1]
    exclusions = Exclusions(find)
    with progress("Comparing frames", len(groups)) as advance:
        for group in groups:
            if (most := max(stars[photo] for photo in group)) > 1:
                frames = {rows[p]: p for p in group if exclusions.allows(rows[p], p in choices)}
                # A raw file and its JPEG are one frame.
                best = {photo.with_suffix("") for photo in _best(frames, choices, find)}
                for photo in group:
                    is_best = photo.with_suffix("") in best
                    stars[photo] = most if is_best else min(stars[photo], most - 1)
            advance(1)
    return stars


def _best(frames: dict[Score, Path], choices: Mapping[Path, Chosen], find: Find) -> list[Path]:
    """The frames that `foveal select --best-of-group` takes."""
    chosen = {photo: choices[photo] for photo in frames.values() if photo in choices}
    if picked := [photo for photo, said in chosen.items() if said.best or said.choice == KEEP]:
        return picked
    ranked = (frames[row] for row in Members(list(frames), find).ranked())
    return [photo for photo in ranked if not (photo in chosen and chosen[photo].choice)][:1]
