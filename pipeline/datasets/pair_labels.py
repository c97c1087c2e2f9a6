"""Turns a table of pairs into a data set, alone or joined to one of scores."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import numpy as np

from foveal.pipeline.datasets.dataset import Dataset, Protocol
from foveal.pipeline.datasets.pairs import read_votes
from foveal.pipeline.datasets.rows import NO_ROW, LabelRows, no_row_notes
from foveal.pipeline.datasets.splits import given_splits
from foveal.pipeline.datasets.table import LabelTable
from foveal.runtime.errors import FovealError
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.labels import PAIRS_SCALE, Labels
from foveal.shards.pairs import Pairs
from foveal.shards.splits import SPLITS, Proportions


def read_pairs(
    table: LabelTable,
    photos: list[str],
    match: Callable[[LabelTable], LabelRows],
    proportions: Proportions,
    protocol: Protocol,
) -> Dataset:
    """`match` finds the photos in a table's first column. The caller draws any hashed splits."""
    columns, votes = read_votes(table, photos)
    cells = np.array([table.column(column) for column in columns[:2]], object).T
    names = {name: place // 2 for place, name in reversed(list(enumerate(cells.flat))) if name}
    grid, origins = np.array(list(names), object)[:, None], table.origins[list(names.values())]
    rows = match(replace(table, header=[table.header[columns[0]]], grid=grid, origins=origins))
    id_of = dict(zip(rows.table.column(0), rows.ids, strict=True))
    ids = np.array([id_of.get(name, "") for name in cells.flat], object).reshape(-1, 2)
    faults = {
        "a photo that was not found": (ids == "").any(axis=1),
        "the same photo twice": ids[:, 0] == ids[:, 1],
        "no winner": ~votes.any(axis=1),
    }
    split_of: dict[str, str] = {}
    if given := given_splits(table):
        (splits, protocol), proportions = given, (0, 0, 0)
        # A photo is in the last of its rows' splits, so that no held-out pair's photo trains.
        for split in SPLITS:
            split_of |= dict.fromkeys(ids[np.equal(splits, split)].flat, split)
        sides = zip(splits, ids.tolist(), strict=True)
        crossing = np.array([{split_of[a], split_of[b]} != {split} for split, (a, b) in sides])
        faults["a photo that is held out in another split"] = crossing
        if "train" in splits and "train" not in compress(splits, ~crossing):
            raise FovealError(
                f"Every training pair in {table} has a photo that is also in a held-out pair. "
                "Split the photos and not the rows, or give --split-column none."
            )
    reasons = np.select(list(faults.values()), list(faults), "")
    for reason, count in Counter(filter(None, reasons)).items():
        place = table.place(int(np.argmax(reasons == reason)), private=True)
        rows.notes.append(f"Left out {pluralize(count, 'row')} with {reason}, such as {place}.")
    ids, votes = ids[reasons == ""], votes[reasons == ""]
    if not len(ids):
        raise FovealError(f"No row of {table} gives a pair. {rows.notes[-1]}")

    paired = set(ids.flat)
    rows.votes = np.zeros((len(rows.ids), len(PAIRS_SCALE.ratings)))
    rows.skip([photo not in paired for photo in rows.ids], "no label")
    splits = [split_of.get(photo, "train") for photo in rows.ids]
    dataset = rows.to_dataset(PAIRS_SCALE, proportions, protocol, splits)
    row_of = {photo: row for row, photo in enumerate(dataset.labels.ids)}
    pairs = Pairs.summed([row_of[photo] for photo in ids.flat], votes)
    used = ", ".join(repr(table.header[column]) for column in columns)
    files = summarize_names([path.name for path in table.paths])
    dataset.notes.insert(0, f"Read {used} as {pluralize(len(pairs), 'pair')}, from {files}.")
    skipped = [skip for skip in dataset.skipped if skip.id not in row_of]
    return replace(dataset, labels=replace(dataset.labels, pairs=pairs), skipped=skipped)


def join(scored: Dataset, paired: Dataset, photos: list[str]) -> Dataset:
    """Both kinds of label, on the scale of the scores. Splits that either table gives are kept."""
    parts = scored, paired
    files = {i: file for part in parts for i, file in zip(part.labels.ids, part.files, strict=True)}
    row_of, extra = {photo: row for row, photo in enumerate(files)}, len(files) - len(scored.labels)
    given = [part for part in parts if not any(part.proportions)]
    splits = dict.fromkeys(files, "train")
    for labels in (part.labels for part in given):
        for photo, split in zip(labels.ids, labels.splits, strict=True):
            splits[photo] = max(splits[photo], split, key=SPLITS.index)
    pairs, rows = paired.labels.pairs, np.array([row_of[photo] for photo in paired.labels.ids])
    labels = Labels(
        list(files),
        list(splits.values()),
        np.pad(scored.labels.scores, (0, extra), constant_values=np.nan),
        np.pad(scored.labels.votes, ((0, extra), (0, 0))),
        pairs=Pairs(rows[pairs.rows], pairs.votes),
    )
    notes = [note for part in parts for note in part.notes if not note.startswith(NO_ROW)]
    return replace(
        (given or parts)[0],
        scale=scored.scale,
        labels=labels,
        files=list(files.values()),
        skipped=[skip for part in parts for skip in part.skipped if skip.id not in files],
        notes=notes + no_row_notes(photos, files.values()),
        tables=[*scored.tables, *paired.tables],
    )
