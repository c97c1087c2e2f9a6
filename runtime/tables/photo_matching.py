"""Matches the names in a table, of labels or of predictions, to photos' ids."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from unicodedata import normalize

from foveal.runtime.photo_formats import RAW_SUFFIXES

# The same whether accents are stored as macOS or as Windows stores them.
photo_id = partial(normalize, "NFC")


def clean_path(cell: str) -> str:
    """A path as an id spells it, whichever system wrote it."""
    return posixpath.normpath(photo_id(cell).replace("\\", "/")) if cell else ""


def numeric_ids(cells: list[str]) -> list[str]:
    """`7` from `7.jpg`, `images/7.jpg`, `7-md.jpg`, or `7.0` as a spreadsheet may write it."""
    number = re.compile(r"(?:.*[/\\])?(\d+)(?:[.,]0+|(?:-md)?\.[A-Za-z]+)?")
    return [c if c.isdigit() or not (match := number.fullmatch(c)) else match[1] for c in cells]


def loose_matches(
    names: Collection[str], photos: Iterable[str], root_name: str, preferred: Collection[str] = ()
) -> dict[str, set[str]]:
    """The photos that each name fits, though it is in another case or lacks a suffix or folders.

    A name may have more folders than its photo only if they end in the root's name. Otherwise
    `other_set/1.jpg` would fit `1.jpg`.
    """
    whole, endings = defaultdict(set), defaultdict(set)
    for photo in photos if names else ():
        for ending in (photo.casefold(), posixpath.splitext(photo.casefold())[0]):
            whole[ending].add(photo)
            while ending := ending.partition("/")[2]:
                endings[ending].add(photo)
    matches: dict[str, set[str]] = {}
    marker = f"/{clean_path(root_name).strip('/').casefold()}/"
    for name in names:
        # A spreadsheet may save the id 123 as 123.0.
        for path in (name.casefold(), re.sub(r"^(\d+)[.,]0+$", r"\1", name)):
            # The table may have been written from further up, or on another machine.
            below_root = f"/{path}".partition(marker)[2] if root_name else ""
            if fits := whole.get(path) or endings.get(path) or whole.get(below_root):
                chosen = {photo for photo in fits if photo in preferred}
                matches.setdefault(name, chosen or _without_raw_twins(fits))
    return matches


def _without_raw_twins(photos: set[str]) -> set[str]:
    """`IMG_1` means `IMG_1.jpg`, if the other file that fits is that photo's raw file."""
    is_one_shot = len({posixpath.splitext(photo)[0] for photo in photos}) == 1
    developed = {photo for photo in photos if not photo.lower().endswith(RAW_SUFFIXES)}
    return developed if is_one_shot and developed else photos
