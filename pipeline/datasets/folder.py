"""A user's own photos: finds their table, and the photo that each of its rows names."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from unicodedata import normalize

import numpy as np

from foveal.pipeline.datasets.dataset import NEED_A_TABLE, Dataset, Source
from foveal.pipeline.datasets.ratings import find_layout, read_ratings
from foveal.pipeline.datasets.rows import OUTSIDE, LabelRows
from foveal.pipeline.datasets.table import LabelTable, read_tables
from foveal.pipeline.listing import Listing
from foveal.runtime.errors import FovealError
from foveal.runtime.photo_names import RAW_SUFFIXES
from foveal.runtime.storage import Location, storage
from foveal.runtime.table import NotLabels
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.labels import Labels, Scale, Skip
from foveal.shards.splits import hash_splits

PROPORTIONS, PROTOCOL = (80, 10, 10), "hash of the id, 80/10/10"
# Excel keeps a ~$ file beside an open workbook.
TABLE_NAME = r"(?!~\$).*\.(csv|tsv|xlsx?|ods)|(labels|ratings|scores|votes)\.(txt|jsonl?|parquet)"

# The same whether accents are stored as macOS or as Windows stores them.
photo_id = partial(normalize, "NFC")


def read_folder(source: Source, listing: Listing, photos: list[str]) -> Dataset:
    """Read the given label tables, or the root's own. With none, read stars or no labels."""
    try:
        table = _find_table(source, listing[""])
        column = table.photo_column(source.photo_column)
        layout = find_layout(table, column)
    except NotLabels as error:
        if source.labels:
            raise
        return _read_without_table(source, photos, str(error))
    rows = _match_photos(table, column, listing, photos)
    dataset = rows.to_dataset(read_ratings(rows, layout), PROPORTIONS, PROTOCOL)
    if not source.labels:
        dataset.notes.insert(0, f"Took the labels from {table.paths[0].name}.")
    if layout.kind != "votes":
        return dataset
    # With a row for each vote, skips are counted by photo and not by row.
    kept = set(dataset.labels.ids)
    skips = {skip.id: skip for skip in dataset.skipped if skip.id not in kept}
    return replace(dataset, skipped=list(skips.values()))


def _find_table(source: Source, names: list[str]) -> LabelTable:
    """The tables given by --labels, or else the root's only one that Foveal did not write."""
    if source.labels:
        return read_tables(source.labels, source)
    tables: dict[str, LabelTable | FovealError] = {}
    for name in (name for name in names if re.fullmatch(TABLE_NAME, name.lower())):
        try:
            tables[name] = read_tables([source.root / name], source)
        except FovealError as error:
            if not isinstance(error, NotLabels):
                tables[name] = error
    if len(tables) > 1:
        choices = summarize_names(list(tables))
        raise FovealError(f"{source.root} holds {choices}. Choose with --labels.")
    table = next(iter(tables.values()), NotLabels("Give --labels FILE."))
    if isinstance(table, LabelTable):
        return table
    raise table


def _read_without_table(source: Source, photos: list[str], advice: str) -> Dataset:
    files = {photo_id(file): file for file in reversed(photos)}
    skipped = [Skip(photo_id(f), f, "repeated id") for f in photos if files[photo_id(f)] != f]
    if not (ids := list(dict.fromkeys([*map(photo_id, photos), *source.stored_ids]))):
        raise FovealError(f"There are no photos under {source.root}. Check the folder's name.")
    if source.stars:
        from foveal.pipeline.datasets import star_labels  # Here, as it imports lxml and Pillow.

        stars, notes = star_labels.read_stars(source, dict(sorted(files.items())), advice)
        ids, scores, scale = list(stars), np.array(list(stars.values())), star_labels.SCALE
    elif any(getattr(source, name) for name in NEED_A_TABLE):
        raise FovealError(f"Found no labels for the options to apply to. {advice}")
    else:
        scores, scale = np.full(len(ids), np.nan), Scale("none", ())
        notes = [f"Found no labels to train on. {advice}"]
    votes = np.zeros((len(ids), len(scale.ratings)))
    labels = Labels(ids, hash_splits(ids, PROPORTIONS), scores, votes)
    paths = [files.get(photo, "") for photo in ids]
    return Dataset(scale, labels, paths, skipped, PROTOCOL, notes, PROPORTIONS)


def _match_photos(table: LabelTable, column: int, listing: Listing, photos: list[str]) -> LabelRows:
    """Find each row's photo. Names are looked up in the listing, so none can leave the root."""
    root, stored, cells = table.source.root, set(table.source.stored_ids), table.column(column)
    files = [prefix + name for prefix, names in listing.items() for name in names]
    known = dict.fromkeys(stored, "")
    known.update((photo_id(file), file) for file in files if not file.isascii())
    known.update(zip(files, files, strict=True))
    names = [cell if cell in known else _relative_path(cell, root) for cell in cells]
    # A photo that one row names in full is never given to another.
    unknown = set(names).difference(known)
    free = {*map(photo_id, photos), *stored}.difference(map(photo_id, names)) if unknown else set()
    loose = _loose_matches(unknown, free, root.resolve().name)
    loose = {name: fits & stored or _without_raw_twins(fits) for name, fits in loose.items()}
    guesses = {name: min(fits) for name, fits in loose.items() if len(fits) == 1}
    names = [guesses.get(name, name) for name in names]

    rows = LabelRows(table, list(map(photo_id, names)), [known.get(n, "") for n in names])
    rows.unrated_files = {photo: known[photo] for photo in table.source.unrated_ids}
    for name, photo in sorted(guesses.items())[:1]:
        count = pluralize(len(guesses), "name")
        rows.notes.append(f"Matched {count} to the only photo that fits, as {name} to {photo}.")
    if any(name in known for name in names):
        rows.skip([name in loose for name in rows.ids], "ambiguous name")
        outside = set(filter(OUTSIDE.match, unknown))
        rows.skip([name in outside for name in rows.ids], "outside the folder")
    else:
        advice = f"fits several photos. Write each photo's path from {root}."
        table.refuse([name in loose for name in names], [column], advice)
    rows.skip_missing(photos)
    return rows


def _without_raw_twins(photos: set[str]) -> set[str]:
    """`IMG_1` means `IMG_1.jpg`, if the other file that fits is that photo's raw file."""
    is_one_shot = len({posixpath.splitext(photo)[0] for photo in photos}) == 1
    developed = {photo for photo in photos if not photo.lower().endswith(RAW_SUFFIXES)}
    return developed if is_one_shot and developed else photos


def _relative_path(cell: str, root: Location) -> str:
    cell = cell if storage(root).local else cell.removeprefix(f"{root}/")
    name = posixpath.normpath(photo_id(cell).replace("\\", "/")) if cell else ""
    return name.removeprefix(f"{root.absolute()}/") if name[:1] == "/" else name


def _loose_matches(names: set[str], photos: set[str], root_name: str) -> dict[str, set[str]]:
    """The photos that each name fits, ignoring letter case, the suffix or leading folders."""
    whole, endings = defaultdict(set), defaultdict(set)
    for photo in photos:
        for ending in (photo.casefold(), posixpath.splitext(photo.casefold())[0]):
            whole[ending].add(photo)
            while ending := ending.partition("/")[2]:
                endings[ending].add(photo)
    matches: dict[str, set[str]] = {}
    marker = f"/{photo_id(root_name).casefold()}/"
    for name in names:
        # A spreadsheet may save the id 123 as 123.0.
        for path in (name.casefold(), re.sub(r"^(\d+)[.,]0+$", r"\1", name)):
            # The table may have been written from further up, or on another machine.
            below_root = f"/{path}".partition(marker)[2]
            if fits := whole.get(path) or endings.get(path) or whole.get(below_root):
                matches.setdefault(name, fits)
    return matches
