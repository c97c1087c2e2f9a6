"""Refuses a table of comparisons, whose verdicts on pairs would pass for scores of one photo."""

import posixpath

from foveal.pipeline.datasets.table import LabelTable
from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import is_photo
from foveal.runtime.tables.cells import PHOTO_HEADING, is_number
from foveal.runtime.tables.formats import SAMPLE_ROWS
from foveal.runtime.tables.photo_matching import clean_path

SIDE = "(a|b|left|right|first|second|loser|opponent)"
MARK = f"({SIDE}|[012]|winner|chosen|rejected|preferred|better|worse|other)"
PHOTO = f"({PHOTO_HEADING}|jpg)"
WINNER = "(.* )?(winner|wins?|won|preferred|preference|choice|chosen|better)( .*)?"


def refuse_pairs(table: LabelTable, photos: list[str]) -> None:
    """Stop if each row is about two photos. A contest's `winner` beside one photo is no pair."""
    naming = _naming_columns(table, photos)
    marked = table.matching(f"{MARK} ?{PHOTO}|{PHOTO} ?{MARK}( id| name| path)?")
    sides = {*marked, *set(table.matching(MARK)).intersection(naming)}
    if winners := table.matching(WINNER):
        # Photos that go by number can be told only by their headings.
        ids = table.matching(f"{SIDE}( id)?|(id|item) ?{MARK}")
        sides.update(naming, [*ids, *winners] if ids else ())
    if len(sides) > 1:
        first, second = (repr(table.header[n]) for n in sorted(sides)[:2])
        raise FovealError(
            f"{table} compares pairs of photos ({first} and {second}), which Foveal does not learn "
            "from. Give --labels a table with one photo in each row, and that photo's own score."
        )
    if len(naming) > 1 and not table.source.photo_column:
        first, second = (repr(table.header[n]) for n in naming[:2])
        raise FovealError(
            f"{table} names two photos in a row ({first} and {second}), and Foveal does not learn "
            "from pairs. If each label is about one of them alone, name it with --photo-column."
        )


def _naming_columns(table: LabelTable, photos: list[str]) -> list[int]:
    """The columns that name photos of the folder, less those that repeat an earlier column's."""
    known = {_key(photo)[-1] for photo in photos}
    columns: dict[int, list[list[str]]] = {}
    for column, cells in enumerate(table.grid[:SAMPLE_ROWS].T):
        keys = [_key(cell.strip()) for cell in cells]
        found = sum(k[-1] in known and not is_number(c) for k, c in zip(keys, cells, strict=True))
        is_repeat = any(all(map(_may_be_same, keys, other)) for other in columns.values())
        if 2 * found > len(cells) and not is_repeat:
            columns[column] = keys
    return list(columns)


def _key(path: str) -> list[str]:
    """A path's folders and name, in lower case and with no suffix."""
    path = clean_path(path).casefold()
    return (posixpath.splitext(path)[0] if is_photo(path) else path).split("/")


def _may_be_same(one: list[str], other: list[str]) -> bool:
    return one[-len(other) :] == other[-len(one) :]
