"""Finds the file that a cell of a user's table names.

Cells are only ever looked up in the root's listing, so none can lead outside it.
"""

import posixpath
import re
from collections import defaultdict
from unicodedata import normalize

from foveal.pipeline.datasets.ledger import Ledger
from foveal.pipeline.datasets.listing import is_photo
from foveal.pipeline.datasets.table import Table
from foveal.runtime.text import counted
from foveal.runtime.urls import Location, Url

OUTSIDE = re.compile(r"/|\.\./|[A-Za-z]:/")


def photo_id(file: str) -> str:
    """The same whether accents are stored as macOS or as Windows stores them."""
    return normalize("NFC", file)


def match_paths(table: Table, column: int, root: Location, files: list[str]) -> Ledger:
    """A ledger of the rows whose photo is there."""
    cells = table.column(column)
    exact = {photo_id(file): file for file in files} | {file: file for file in files}
    names = [cell if cell in exact else _tidy(cell, root) for cell in cells]
    found = [exact.get(name, "") for name in names]
    photos = list(filter(is_photo, files))

    unmatched = {name for name, file in zip(names, found, strict=True) if not file}
    # A photo that one row names in full is never given to another.
    loose = _loose_matches(unmatched, set(photos).difference(found), root.resolve().name)
    guesses = {name: fits[0] for name, fits in loose.items() if len(fits) == 1}
    found = [file or guesses.get(name, "") for name, file in zip(names, found, strict=True)]

    ids = [photo_id(file) or name for name, file in zip(names, found, strict=True)]
    ledger = Ledger(table, ids, found)
    if guesses:
        ledger.notes.append(
            f"Matched {counted(len(guesses), 'name')} to the only photo that fits, "
            f"such as {min(guesses)} to {guesses[min(guesses)]}."
        )
    if not any(found) and (shared := [name for name in names if loose.get(name)]):
        advice = f"fits {len(loose[shared[0]])} photos. Write each photo's path from {root}."
        raise table.fault(names.index(shared[0]), column, advice)
    if any(found):
        lost = unmatched.difference(guesses)
        ledger.skip([name in lost and name in loose for name in ledger.ids], "ambiguous name")
        outside = set(filter(OUTSIDE.match, lost))
        ledger.skip([name in outside for name in ledger.ids], "outside the folder")
    ledger.skip_missing(root, photos)
    return ledger


def _tidy(cell: str, root: Location) -> str:
    if isinstance(root, Url):
        cell = cell.removeprefix(f"{root}/")
    name = posixpath.normpath(photo_id(cell).replace("\\", "/")) if cell else ""
    return name.removeprefix(f"{root.absolute()}/") if name[:1] == "/" else name


def _loose_matches(names: set[str], photos: set[str], root_name: str) -> dict[str, list[str]]:
    """The photos that each name fits, but for letter case, the suffix or leading folders."""
    whole, endings = defaultdict(list), defaultdict(list)
    for photo in photos if names else ():
        path = photo_id(photo).casefold()
        for ending in (path, path.rpartition(".")[0]):
            whole[ending].append(photo)
            while ending := ending.partition("/")[2]:
                endings[ending].append(photo)
    marker = f"/{photo_id(root_name).casefold()}/"
    matches = {}
    for name in names:
        path = name.casefold()
        # The table may have been written from further up, or on another machine.
        below_root = f"/{path}".partition(marker)[2]
        if fits := whole.get(path) or endings.get(path) or whole.get(below_root):
            matches[name] = fits
    return matches
