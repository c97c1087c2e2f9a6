"""The scores that a fitted run's percentiles are measured against."""

from pathlib import Path

from foveal.pipeline.photos.expand import expand
from foveal.runtime.storage import Location, on_disk
from foveal.runtime.tables.photo_matching import photo_id
from foveal.runtime.terminal import progress, say
from foveal.runtime.text import summarize_names
from foveal.shards.labels import Labels
from foveal.shards.recipe import digest
from foveal.tools.scorer.scorer import Scorer

MIN_REFERENCE, FULL_REFERENCE = 30, 200


def reference_scores(
    scorer: Scorer, known: list[float], root: Location, rated: Labels
) -> list[float]:
    """The cross-validated scores, topped up with those of unrated photos. Empty if too few."""
    scores, unreadable = list(known), []
    if len(scores) < FULL_REFERENCE:
        files = _unrated(on_disk(root), rated)[: FULL_REFERENCE - len(scores)]
        with progress("Scoring unrated photos, for percentiles", len(files)) as advance:
            for result in scorer.stream(files):
                if result.score is None:
                    unreadable.append(f"{result.path} ({result.error})")
                else:
                    scores.append(result.score)
                advance(1)
    if unreadable:
        say(f"Left out of the reference: {summarize_names(unreadable)}.")
    if len(scores) >= MIN_REFERENCE:
        return scores
    say(f"The run gives no percentiles, as they need {MIN_REFERENCE} photos, rated or not.")
    return []


def _unrated(root: Path, rated: Labels) -> list[Path]:
    """The unrated photos in a random but fixed order, so that the next fit draws the same ones."""
    ids = set(rated.ids)
    names = {file: photo_id(file.relative_to(root).as_posix()) for file in expand([root])}
    files = (file for file, name in names.items() if name not in ids and file.is_file())
    return sorted(files, key=lambda file: digest(names[file]))
