"""Reads the choices that a person saved from a gallery, and finds the photos that they are for."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.tables.photo_matching import clean_path
from foveal.runtime.tables.table import Table, read_table
from foveal.runtime.terminal import warn
from foveal.runtime.text import pluralize, printable, summarize_names, unescape_formula

COLUMNS = ("path", "key", "fingerprint", "group", "choice", "rating", "best")
KEEP, REJECT = "keep", "reject"
# What a cell may hold, once it is in lower case, and what to say if it does not.
CELLS = {
    "choice": (f"|{KEEP}|{REJECT}", "is not keep, reject or empty."),
    "rating": (r"|[1-5]([.,]0+)?", "is not 1 to 5, or empty."),
    "best": (r"|[01]([.,]0+)?", "is not 1 or empty."),
}

Name = tuple[str, str | None]  # A photo's path and key.


@dataclass(frozen=True)
class Chosen:
    """What a person said of one photo. It may be only that another in its `group` is the best."""

    path: str
    key: str | None = None
    fingerprint: str | None = None
    group: str | None = None
    choice: str | None = None  # KEEP or REJECT.
    rating: int | None = None
    best: bool = False


def read_choices(file: Path) -> list[Chosen]:
    """The rows of a file of choices, as the gallery or a spreadsheet saved it."""
    table = read_table(file, None, None, "path")
    if not table.has_headings(COLUMNS):
        raise FovealError(
            f"{file} needs the columns {', '.join(COLUMNS)}. Give the file that the gallery saved."
        )
    rows: dict[Name, Chosen] = {}
    bests: dict[str | None, Chosen] = {}
    for n, cells in enumerate(zip(*(_column(table, name) for name in COLUMNS), strict=True)):
        path, key, fingerprint, group, choice, rating, best = cells
        letters, stars = fingerprint.lower() or None, int(rating[0]) if rating else None
        row = Chosen(path, key or None, letters, group or None, choice or None, stars, "1" in best)
        if not path:
            raise FovealError(f"{table.place(n)}: it has no `path`. Fix or delete it.")
        if rows.setdefault((path, row.key), row) != row:
            raise FovealError(f"{table.place(n)}: {path} has another row. Delete one.")
        if row.best and (not group or choice == REJECT or bests.setdefault(group, row) != row):
            advice = "A best photo needs a group with no other best, and cannot be rejected."
            raise FovealError(f"{table.place(n)}: {path} cannot be the best. {advice}")
    return list(rows.values())


def _column(table: Table, name: str) -> list[str]:
    cells = table.column(column := table.only(table.matching(name), "one heading for each"))
    if name not in CELLS:
        return list(map(unescape_formula, cells))
    pattern, advice = CELLS[name]
    table.refuse([not re.fullmatch(pattern, cell.lower()) for cell in cells], [column], advice)
    return list(map(str.lower, cells))


def match_choices(
    choices: Sequence[Chosen], photos: Iterable[tuple[str, str | None, str | None]]
) -> dict[Name, Chosen]:
    """The choice for each of these photos that has one. A photo is a path, key and fingerprint.

    The file lies far from the photos, and a page holds no absolute path. So a choice is for the
    photo with the shortest path that ends in its own. Their fingerprints must agree, if both have
    one.
    """
    by_name, fits = defaultdict(list), defaultdict(set)
    for row in choices:
        by_name[_last_part(row.path, row.key)].append(row)
    for path, key, fingerprint in photos:
        for row in by_name.get(_last_part(path, key), ()):
            whole, end = _spelled(path), re.sub(r"^(\.\./)+", "", _spelled(row.path))
            has_changed = fingerprint and row.fingerprint and fingerprint != row.fingerprint
            if f"/{whole}".endswith(f"/{end}") and not has_changed:
                distance = (path, key) != (row.path, row.key), whole.count("/")
                fits[row].add((distance, (path, key)))
    matches = {}
    for row in sorted(fits, key=lambda row: len(row.path)):  # The fuller path has the last word.
        nearest = min(distance for distance, _ in fits[row])
        name, *others = (name for distance, name in fits[row] if distance == nearest)
        if others:
            paths = summarize_names(sorted(path for path, _ in (name, *others)))
            raise FovealError(f"The choice for {row.path} fits {paths}. Give it a fuller path.")
        matches[name] = row
    used = set(matches.values())
    if lost := [row.key or row.path for row in choices if row not in used]:
        problem = f"{pluralize(len(lost), 'choice')} ({summarize_names(lost)})"
        if not matches:
            raise FovealError(f"Found no photo for {problem}. They moved, changed or are others.")
        warn(f"left out {problem}, for photos that are not here or have changed.")
    return matches


def _spelled(path: str) -> str:
    return clean_path(printable(path).strip())


def _last_part(path: str, key: str | None) -> tuple[str, str]:
    """A spreadsheet drops the zeros at the start of a key such as 000123."""
    return posixpath.basename(_spelled(path)), re.sub(r"^0+(?=\d+$)", "", _spelled(key or ""))
