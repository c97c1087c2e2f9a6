"""What a rebuild keeps from the store: its source of labels, their options, scale and groups."""

import os
import posixpath
from dataclasses import fields, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from foveal.pipeline.datasets import Dataset, DatasetSpec, read_dataset
from foveal.pipeline.datasets.dataset import Protocol
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location, storage
from foveal.runtime.terminal import say, warn
from foveal.runtime.text import command, summarize_names
from foveal.shards.labels import Labels
from foveal.shards.manifest import LabelSource, Manifest, SplitSource
from foveal.shards.splits import Proportions, with_groups
from foveal.shards.store import LABELS_NAME, Store

LABEL_OPTIONS = [field.name for field in fields(DatasetSpec) if field.type == str | None]
# With a new table, the user must give these again: to reuse or drop them could misread it silently.
MUST_BE_REPEATED = ("direction", "rater")
OUTLIVE_A_TABLE = ("scale", "val_share")
LABEL_COLUMNS = {"label_column", "rater_column"}
UNKNOWN_FOLDER = "?/"  # Stands in for a path that may be private.


class LabelsNeeded(FovealError):
    """The store's labels or splits came from a file that this build was not given."""


def read_labels(
    source: DatasetSpec, earlier: Manifest | None, prune: bool
) -> tuple[Dataset, LabelSource]:
    """Read a data set, taking whatever `source` leaves out from the store's earlier build."""
    if earlier and earlier.label_source and source.labels and not prune:
        names, given = _table_names(earlier.label_source), {table.name for table in source.labels}
        if given < names:
            raise FovealError(
                f"The store's labels also came from {summarize_names(sorted(names - given))}. "
                "Give every table with --labels or, to remove their photos, add --prune."
            )
    stored = earlier.label_source if earlier else None
    were_given = bool(source.labels or (stored and stored.tables_were_given))
    source, dataset = _reread(source, earlier) if earlier else (source, read_dataset(source))
    tables = [_path_to_record(source.root, table) for table in dataset.tables]
    options = {name: value for name in LABEL_OPTIONS if (value := getattr(source, name))}
    were_given, root_name = were_given and bool(tables), source.root.resolve().name
    return dataset, LabelSource(tables, were_given, options, sorted(dataset.test_ids), root_name)


def stored_labels(store: Store) -> Labels | None:
    """The store's labels, or None with a warning if they cannot be read."""
    try:
        return store.labels()
    except FovealError:
        warn(f"The store's {LABELS_NAME} is missing or damaged, so copies are regrouped.")
        return None


def keep_groups(labels: Labels, earlier: Labels, proportions: Proportions) -> Labels:
    """Keep each stored photo in its group of near copies, and so in its drawn split."""
    groups = dict(zip(earlier.ids, earlier.groups, strict=True))
    labels = with_groups(labels, list(map(groups.get, labels.ids)), proportions)
    if len(labels.votes.T):  # A photo that has lost its label keeps its split.
        splits = dict(zip(earlier.ids, earlier.splits, strict=True))
        for row in np.flatnonzero(~labels.has_label):
            labels.splits[row] = splits.get(labels.ids[row], labels.splits[row])
    tested = {p for p, split in zip(earlier.ids, earlier.splits, strict=True) if split == "test"}
    rows = zip(labels.ids, labels.splits, strict=True)
    if moved := [photo for photo, split in rows if split != "test" and photo in tested]:
        warn(f"These labels take {len(moved):,} out of the test photos: {summarize_names(moved)}.")
    return labels


def _reread(given: DatasetSpec, earlier: Manifest) -> tuple[DatasetSpec, Dataset]:
    """Read the data set with the store's options, test list and scale. Also return its source."""
    source, is_same_column, stored = given, True, earlier.label_source
    if stored:
        source, is_same_column = _fill_options(_with_stored_stars(given, earlier), stored)
    old = earlier.scale
    keeps_scale = source.keep_scale and old.kind != "none"
    source = replace(
        source,
        stored_protocol=Protocol(earlier.split_source, earlier.protocol),
        stored_scale=old if keeps_scale and is_same_column and source.scale is None else None,
    )
    dataset = read_dataset(source)
    if dataset.scale.kind == "none" and old.kind != "none":
        raise LabelsNeeded("Its table was not found: to change the store, give --labels.")
    had_list = earlier.split_source in (SplitSource.OFFICIAL_LIST, SplitSource.TEST_LIST)
    lost_list = had_list and dataset.protocol.source != earlier.split_source
    if lost_list and not (stored or given.test_list or given.split_column):  # Version 1 has no ids.
        raise LabelsNeeded(
            f"Its splits came from {earlier.protocol}: to change the store, give --test-list."
        )
    if keeps_scale and dataset.scale != old:
        warn(f"The store changes from {old} to {dataset.scale}, which earlier runs do not fit.")
    return source, dataset


def _with_stored_stars(source: DatasetSpec, earlier: Manifest) -> DatasetSpec:
    """Labels that came from no table came from stars, and do so until --labels says otherwise."""
    has_no_table = earlier.label_source and not earlier.label_source.tables
    if source.labels or not has_no_table or earlier.scale.kind == "none":
        return source
    if not (source.stars or source.stars_only):
        raise LabelsNeeded(
            "The store's labels came from stars: to change it, run `foveal fit` or give --labels."
        )
    return replace(source, stars_only=True)


def _fill_options(source: DatasetSpec, earlier: LabelSource) -> tuple[DatasetSpec, bool]:
    """Fill in the store's label options. Also say whether the labels' column is unchanged."""
    if source.stars_only and earlier.tables:
        return source, False  # A table's options say nothing about stars.
    given = {name for name in LABEL_OPTIONS if getattr(source, name) is not None}
    left_out = set(LABEL_OPTIONS) - given
    reused: dict[str, Any] = {k: value for k, value in earlier.options.items() if k in left_out}
    is_same_table = not source.labels or {t.name for t in source.labels} == _table_names(earlier)
    if not is_same_table:
        if required := [name for name in MUST_BE_REPEATED if name in reused]:
            option = _flag(required[0])
            raise FovealError(
                f"The store was built from another table, with {option} {reused[required[0]]}. "
                f"Give {option} for this one, or {option} '' for none."
            )
        reused = {name: value for name, value in reused.items() if name in OUTLIVE_A_TABLE}
    if source.test_list:
        reused.pop("split_column", None)
    words = [f"{_flag(name)}={value}" for name, value in reused.items()]
    # AVA's and Photo.net's own tables are found again by their fixed names.
    if (earlier.tables_were_given or source.dataset == "folder") and not source.labels:
        reused["labels"] = [_find_table(source, table) for table in earlier.tables]
        words += [f"--labels={table}" for table in reused["labels"]]
    if words:
        say(f"Using the store's {command(*words)}.")
    is_same_column = is_same_table and all(
        getattr(source, name) == earlier.options.get(name, "") for name in given & LABEL_COLUMNS
    )
    return replace(source, **reused, test_ids=earlier.test_ids), is_same_column


def _path_to_record(root: Location, table: Location) -> str:
    """A table's path if it is in the root or beside it. Any other path may be private."""
    places = root.resolve(), table.parent.resolve() / table.name
    folder, path = (str(place).replace(os.sep, "/") for place in places)
    if path.startswith(f"{folder}/"):
        return path.removeprefix(f"{folder}/")
    is_beside = posixpath.dirname(path) == posixpath.dirname(folder)
    return ("../" if is_beside else UNKNOWN_FOLDER) + table.name


def _find_table(source: DatasetSpec, table: str) -> Location:
    """Find a table by the path that the manifest records."""
    root, name = source.root, table.removeprefix("../")
    # The manifest may be untrusted, so its path must stay in or beside the root.
    is_outside = PurePath(name).anchor or ".." in PurePath(name).parts
    if not (is_outside or name.startswith(UNKNOWN_FOLDER)):
        path = (root if name == table else root.resolve().parent) / name
        if storage(path).size() is not None:
            return path
    raise LabelsNeeded(
        f"The store's labels came from {posixpath.basename(table)}, which was not found: to change "
        f"the store, give --labels{' or --stars' if source.stars else ''}."
    )


def _table_names(source: LabelSource) -> set[str]:
    return set(map(posixpath.basename, source.tables))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
