"""Finds the store's photo that each row of a table of predictions names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from unicodedata import normalize

import numpy as np

from foveal.runtime.cells import PHOTO_HEADING
from foveal.runtime.errors import FovealError
from foveal.runtime.photo_names import is_photo
from foveal.runtime.table import Table
from foveal.runtime.text import summarize_names, unescape_formula
from foveal.shards.labels import Rows

UNMATCHED, AMBIGUOUS = -1, -2


def photo_columns(table: Table, name: str | None) -> list[int]:
    """The column that `name` gives, or else every one that may name photos."""
    if name:
        return [table.named(name, "--photo-column")]
    files = [n for n in range(len(table.header)) if any(map(is_photo, table.sample(n)))]
    return list(dict.fromkeys([*table.matching(f"{PHOTO_HEADING}|id|name|key"), *files])) or [0]


def match_photos(table: Table, columns: list[int], ids: Sequence[str]) -> tuple[Rows, list[str]]:
    """For each row, the index of its photo in `ids` or else UNMATCHED, and the row's own name."""
    finder = _Finder(ids)
    found = {n: np.fromiter(map(finder.find, table.column(n)), np.intp) for n in columns}
    for a, b in combinations(columns, 2):
        if ((found[a] != found[b]) & (found[a] >= 0) & (found[b] >= 0)).any():
            table.only([a, b], "--photo-column")
    photos = np.max(list(found.values()), axis=0)
    for column in columns:
        advice = "fits several photos. Write each photo's id, or its whole path."
        table.refuse((found[column] == AMBIGUOUS) & (photos < 0), [column], advice)
    best = max(columns, key=lambda column: (found[column] >= 0).sum())
    if not (photos >= 0).any():
        raise FovealError(
            f"No photo in {table} is in the store: it has {summarize_names(table.sample(best)[:3])}"
            f", and the store has {summarize_names(ids[:3])}. Check --shards and --photo-column."
        )
    return photos, [name or table.place(row) for row, name in enumerate(table.column(best))]


class _Finder:
    """Looks a name up as an id, and then as a path or file name in any letter case."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._exact = {photo: row for row, photo in enumerate(ids)}

    def find(self, name: str) -> int:
        if name in self._exact:
            return self._exact[name]
        if (unescaped := unescape_formula(name)) != name:
            return self.find(unescaped)
        # A spreadsheet may save the id 123 as 123.0.
        path = re.sub(r"^(\d+)[.,]0+$", r"\1", normalize("NFC", name).replace("\\", "/"))
        whole, stems, endings = self._loose
        parts = posixpath.normpath(path).split("/")
        for start in range(len(parts)):  # The table may have been written from further up.
            if (tail := "/".join(parts[start:])) in self._exact:
                return self._exact[tail]
            tail = tail.casefold()
            fits = whole.get(tail) or stems.get(tail) or whole.get(_stem(tail))
            if fits := fits or (None if start else endings.get(tail)):
                return min(fits) if len(fits) == 1 else AMBIGUOUS
        return UNMATCHED

    @cached_property
    def _loose(self) -> tuple[dict[str, set[int]], ...]:
        """Rows by their ids in lower case: whole, without the suffix, and without some folders."""
        whole, stems, endings = defaultdict(set), defaultdict(set), defaultdict(set)
        for photo, row in self._exact.items():
            whole[folded := photo.casefold()].add(row)
            stems[_stem(folded)].add(row)
            while folded := folded.partition("/")[2]:
                endings[folded].add(row)
                endings[_stem(folded)].add(row)
        return whole, stems, endings


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0] if is_photo(path) else path
