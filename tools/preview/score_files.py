"""The page of a file that `foveal score` wrote. It needs no model, so it imports no torch."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from foveal.pipeline.photos.listing import find_photos
from foveal.runtime.text import pluralize
from foveal.tools.preview.gallery import make_gallery, shortened
from foveal.tools.preview.page import Page
from foveal.tools.score_files.changes import Changes
from foveal.tools.score_files.reader import ScoredFiles, read_scores
from foveal.tools.score_files.writer import SUFFIXES


def is_score_file(path: Path) -> bool:
    """Whether to read an argument as scores: it has their suffix, or is a file but no photo."""
    if path.is_file():
        return not find_photos(path.parent, [path.name])
    return path.suffix.lower() in SUFFIXES and not path.exists()


def scored_files(file: Path) -> Iterator[Path]:
    """The local files that a file of scores names."""
    files = ScoredFiles(file)
    paths = {str(score.path) for score in read_scores(file)}
    yield from (Path(files.resolve(path)) for path in paths if "://" not in path)


def preview_scores(
    file: Path, room: int, image_column: str | None = None, allow_changed: bool = False
) -> Page:
    """A gallery of at most `room` of the file's photos."""
    find = ScoredFiles(file).resolve
    rows = list(read_scores(file))
    if image_column:
        rows = [replace(row, image_column=row.image_column or image_column) for row in rows]
    changes = None if allow_changed else Changes(file)
    gallery = make_gallery(rows, room, shortened(file), find, changes)
    scores = gallery.ranking.scores
    high, low = (f"{score.score:.{gallery.digits}f}" for score in (scores[0], scores[-1]))
    summary = f"{pluralize(len(scores), 'photo')}, with scores from {low} to {high}"
    summary += f" by {scores[0].model}." if scores[0].model else "."
    return Page(file.name, summary, gallery=gallery)
