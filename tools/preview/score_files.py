"""The page of a file that `foveal score` wrote. It needs no model, so it imports no torch."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from foveal.pipeline.photos.listing import find_photos
from foveal.runtime.tables.photo_matching import photo_id
from foveal.runtime.text import pluralize
from foveal.tools.preview.gallery import make_gallery, shortened
from foveal.tools.preview.page import Page
from foveal.tools.score_files.changes import Changes
from foveal.tools.score_files.reader import Find, ScoredFiles, read_scores
from foveal.tools.score_files.row import Score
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
    rows += _unscored_neighbours(rows, find)
    changes = None if allow_changed else Changes(file)
    gallery = make_gallery(rows, room, shortened(file), find, changes)
    scores = gallery.ranking.scores
    high, low = gallery.figure(scores[0]), gallery.figure(scores[-1])
    summary = f"{pluralize(len(scores), 'photo')}, with scores from {low} to {high}"
    summary += f" by {scores[0].model}." if scores[0].model else "."
    return Page(file.name, summary, gallery=gallery)


def _unscored_neighbours(rows: list[Score], find: Find) -> list[Score]:
    """The photos beside scored ones that have no row, as a file that could not be read has none."""
    scored = defaultdict(set)
    for path in (Path(str(r.path)) for r in rows if r.key is None and "://" not in str(r.path)):
        scored[path.parent].add(photo_id(path.name))
    unscored = []
    for folder, names in scored.items():
        files = (path for path in Path(find(str(folder))).glob("[!.]*") if path.is_file())
        others = sorted(path.name for path in files if photo_id(path.name) not in names)
        photos = find_photos(Path(find(str(folder))), others)
        unscored += [Score(str(folder / name)) for name in photos]
    return unscored
