"""Finds the store's photo that each row of a table of predictions names."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import is_photo
from foveal.runtime.tables.cells import PHOTO_HEADING
from foveal.runtime.tables.photo_matching import clean_path, loose_matches, numeric_ids
from foveal.runtime.tables.table import Table
from foveal.runtime.text import summarize_names, unescape_formula
from foveal.shards.labels import Rows
from foveal.shards.manifest import Manifest

UNMATCHED, AMBIGUOUS = -1, -2


def photo_columns(table: Table, name: str | None) -> list[int]:
    """The column that `name` gives, or else every one that may name photos."""
    if name:
        return [table.named(name, "--photo-column")]
    files = [n for n in range(len(table.header)) if any(map(is_photo, table.sample(n)))]
    return list(dict.fromkeys([*table.matching(f"{PHOTO_HEADING}|id|name|key"), *files])) or [0]


def match_photos(
    table: Table, columns: list[int], ids: Sequence[str], manifest: Manifest, root: str | None
) -> tuple[Rows, list[str]]:
    """For each row, the index of its photo in `ids` or else UNMATCHED, and the row's own name."""
    root = root or (manifest.label_source.root_name if manifest.label_source else "")
    read = list if manifest.dataset == "folder" else numeric_ids
    found = {n: _find(read(table.column(n)), ids, root) for n in columns}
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
            f", and the store has {summarize_names(ids[:3])}. Check --shards and --photo-column. "
            "If a folder in the table's paths is the one that the store was built from, name it "
            "with --root."
        )
    return photos, [name or table.place(row) for row, name in enumerate(table.column(best))]


def _find(cells: list[str], ids: Sequence[str], root_name: str) -> Rows:
    rows = {photo: row for row, photo in enumerate(ids)}
    names = [cell if cell in rows else clean_path(unescape_formula(cell)) for cell in cells]
    for name, fits in loose_matches(set(names).difference(rows), ids, root_name).items():
        rows[name] = rows[min(fits)] if len(fits) == 1 else AMBIGUOUS
    return np.array([rows.get(name, UNMATCHED) for name in names], np.intp)
