"""A user's own photos: finds their table, and the photo that each of its rows names."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from foveal.pipeline.datasets.dataset import (
    FOR_PAIRS,
    FOR_SCORES,
    NEED_A_TABLE,
    Dataset,
    DatasetSpec,
    Protocol,
)
from foveal.pipeline.datasets.pair_labels import join, read_pairs
from foveal.pipeline.datasets.pairs import compares_pairs
from foveal.pipeline.datasets.ratings import Layout, find_layout, read_ratings
from foveal.pipeline.datasets.rows import OUTSIDE, LabelRows
from foveal.pipeline.datasets.table import LabelTable, read_tables, stack
from foveal.pipeline.metadata.choices import COLUMNS as CHOICE_COLUMNS
from foveal.pipeline.photos.listing import Listing
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location, storage
from foveal.runtime.tables.photo_matching import clean_path, loose_matches, photo_id
from foveal.runtime.tables.table import NotLabels
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.labels import PAIRS_SCALE, Labels, Scale, Skip
from foveal.shards.manifest import SplitSource
from foveal.shards.pairs import Pairs
from foveal.shards.splits import hash_splits

PROPORTIONS, PROTOCOL = (80, 10, 10), Protocol(SplitSource.HASH, "hash of the id, 80/10/10")
STARS_SCALE = Scale("score", (1.0, 2.0, 3.0, 4.0, 5.0))
# Excel keeps a ~$ file beside an open workbook.
TABLE_NAME = r"(?!~\$).*\.(csv|tsv|xlsx?|ods)|(labels|ratings|scores|votes)\.(txt|jsonl?|parquet)"


def read_folder(source: DatasetSpec, listing: Listing, photos: list[str]) -> Dataset:
    """Read the given label tables, or the root's own. With none, read stars or no labels."""
    if source.stars_only:
        dataset = _read_without_table(source, photos, "Give --labels FILE.")
        if unread := summarize_names(_table_names(listing[""])):
            dataset.notes.insert(1, f"Did not read {unread}. To learn from a table, give --labels.")
        return dataset
    may_mean_stars = source.stars and not source.labels
    try:
        tables = _find_tables(source, listing[""])
        choices = [table for table in tables if table.has_headings(CHOICE_COLUMNS)]
        if 0 < len(choices) < len(tables):
            raise FovealError(f"Give the choices in {choices[0]} with no other kind of table.")
        paired = [table for table in tables if not choices and compares_pairs(table, photos)]
        scored = [table for table in tables if not any(table is t for t in choices + paired)]
        if scored:
            column = (table := stack(scored)).photo_column(source.photo_column)
            layout = find_layout(table, column)
    except NotLabels as error:
        if source.labels:
            raise
        return _read_without_table(source, photos, str(error))
    except FovealError as error:
        if may_mean_stars:
            raise FovealError(f"{error} To learn from the photos' stars, give --stars.") from None
        raise
    if may_mean_stars:
        from foveal.pipeline.datasets import star_labels  # Here, as it imports lxml and Pillow.

        star_labels.refuse_rival_table(source, photos, tables[0].paths[0])
    if not scored:
        what = "compares pairs of photos" if paired else "holds choices"
        source.refuse((*FOR_SCORES, "direction", "zero"), f"is for scores, and {tables[0]} {what}.")
    if paired:
        source.refuse(["rater"], "is not for pairs: cut their table to that rater's rows.")
    else:
        source.refuse(FOR_PAIRS, "is for a table of pairs, and none is in use.")

    match = partial(_match_photos, listing=listing, photos=photos)
    if choices:
        dataset = _read_choices(source, [table.paths[0] for table in choices], photos)
    elif scored:
        dataset = _read_scores(table, layout, partial(match, column=column))
    if paired:
        pairs = read_pairs(stack(paired), photos, partial(match, column=0), PROPORTIONS, PROTOCOL)
        dataset = join(dataset, pairs, photos) if scored else pairs
    if not source.labels:
        dataset.notes.insert(0, f"Took the labels from {tables[0].paths[0].name}.")
    return dataset


def _read_scores(
    table: LabelTable, layout: Layout, match: Callable[[LabelTable], LabelRows]
) -> Dataset:
    source = table.source

    def rate(bounds: str | None) -> Dataset:
        rows = match(table)
        return rows.to_dataset(read_ratings(rows, layout, bounds), PROPORTIONS, PROTOCOL)

    dataset = rate(source.scale)
    if source.stored_scale and source.stored_scale != dataset.scale:
        dataset = _on_stored_scale(source.stored_scale, dataset, rate)
    if layout.kind != "votes":
        return dataset
    # With a row for each vote, skips are counted by photo and not by row.
    kept = set(dataset.labels.ids)
    skips = {skip.id: skip for skip in dataset.skipped if skip.id not in kept}
    return replace(dataset, skipped=list(skips.values()))


def _on_stored_scale(scale: Scale, dataset: Dataset, rate: Callable[[str], Dataset]) -> Dataset:
    """Put the labels on the store's scale, so that one new rating does not shift the others."""
    new = dataset.scale
    if scale.ratings[0] <= new.ratings[0] and new.ratings[-1] <= scale.ratings[-1]:
        rescaled = rate(_scale_option(scale))
        return rescaled if rescaled.scale == scale else dataset
    if new.kind == "binary":
        return dataset
    raise FovealError(
        f"The store has {scale}, and the table now has {new}. "
        f"Fix the table or, to change the scale, give --scale={_scale_option(new)}."
    )


def _scale_option(scale: Scale) -> str:
    """The scale as --scale takes it, such as 1-5."""
    return "-".join(np.format_float_positional(scale.ratings[end], trim="-") for end in (0, -1))


def _table_names(names: list[str]) -> list[str]:
    return [name for name in names if re.fullmatch(TABLE_NAME, name.lower())]


def _find_tables(source: DatasetSpec, names: list[str]) -> list[LabelTable]:
    """The tables given by --labels, or else the root's only one that Foveal did not write."""
    if source.labels:
        return [read_tables([path], source) for path in source.labels]
    tables: dict[str, LabelTable | FovealError] = {}
    for name in _table_names(names):
        try:
            tables[name] = read_tables([source.root / name], source)
        except NotLabels:
            continue
        except FovealError as error:
            tables[name] = error
    if len(tables) > 1:
        choices = summarize_names(list(tables))
        raise FovealError(f"{source.root} holds {choices}. Choose with --labels.")
    table = next(iter(tables.values()), NotLabels("Give --labels FILE."))
    if isinstance(table, LabelTable):
        return [table]
    raise table


def _read_without_table(source: DatasetSpec, photos: list[str], advice: str) -> Dataset:
    files, skipped = _files_by_id(photos)
    if not (ids := list(dict.fromkeys([*map(photo_id, photos), *source.stored_ids]))):
        raise FovealError(f"There are no photos under {source.root}. Check the folder's name.")
    if source.stars or source.stars_only:
        from foveal.pipeline.datasets import star_labels  # Here, as it imports lxml and Pillow.

        return _from_judgements(source, photos, *star_labels.read_stars(source, files, advice))
    if any(getattr(source, name) for name in NEED_A_TABLE):
        raise FovealError(f"Found no labels for the options to apply to. {advice}")
    scores, votes = np.full(len(ids), np.nan), np.zeros((len(ids), 0))
    labels = Labels(ids, hash_splits(ids, PROPORTIONS), scores, votes)
    paths, notes = [files.get(i, "") for i in ids], [f"Found no labels to train on. {advice}"]
    return Dataset(Scale("none", ()), labels, paths, skipped, PROTOCOL, notes, PROPORTIONS)


def _read_choices(source: DatasetSpec, tables: list[Location], photos: list[str]) -> Dataset:
    from foveal.pipeline.datasets.choice_labels import read_judgements  # It imports Pillow.

    found = read_judgements(source, tables, _files_by_id(photos)[0])
    if not (found.stars or found.pairs):
        raise FovealError(
            f"{found.notes[0]} That gives nothing to learn. Keep some photos and reject others, "
            "pick the best of a group, or give stars."
        )
    return replace(_from_judgements(source, photos, *found), tables=tables)


def _from_judgements(
    source: DatasetSpec,
    photos: list[str],
    stars: dict[str, float],
    winners: list[tuple[str, str]],
    notes: list[str],
) -> Dataset:
    """A stored photo that has lost its stars and pairs is kept, with no label."""
    files, skipped = _files_by_id(photos)
    paired = [photo for pair in winners for photo in pair]
    kept = [photo for photo in files if photo in source.stored_ids]
    row_of = {photo: row for row, photo in enumerate(dict.fromkeys([*kept, *stars, *paired]))}
    pairs = Pairs.summed([row_of[photo] for photo in paired], [(1, 0)] * len(winners))
    ids, scale = list(row_of), STARS_SCALE
    if pairs and len(set(stars.values())) < 2:  # Equal stars give no scale to predict on.
        stars, scale = {}, PAIRS_SCALE
    scores = np.array([stars.get(photo, np.nan) for photo in ids])
    votes = np.zeros((len(ids), len(scale.ratings)))
    labels = Labels(ids, hash_splits(ids, PROPORTIONS), scores, votes, pairs=pairs)
    return Dataset(scale, labels, [files[i] for i in ids], skipped, PROTOCOL, notes, PROPORTIONS)


def _files_by_id(photos: list[str]) -> tuple[dict[str, str], list[Skip]]:
    files = {photo_id(file): file for file in reversed(photos)}
    skipped = [Skip(photo_id(f), f, "repeated id") for f in photos if files[photo_id(f)] != f]
    return dict(sorted(files.items())), skipped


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
    loose = loose_matches(unknown, free, root.resolve().name, preferred=stored)
    guesses = {name: min(fits) for name, fits in loose.items() if len(fits) == 1}
    names = [guesses.get(name, name) for name in names]

    rows = LabelRows(table, list(map(photo_id, names)), [known.get(n, "") for n in names])
    rows.unrated_files = {photo: known[photo] for photo in table.source.unrated_ids}
    if guesses:
        name, photo = min(guesses.items())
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


def _relative_path(cell: str, root: Location) -> str:
    cell = cell if storage(root).local else cell.removeprefix(f"{root}/")
    name = clean_path(cell)
    return (
        name.removeprefix(f"{clean_path(str(root.absolute()))}/") if OUTSIDE.match(name) else name
    )
