"""Reads a table of predictions, from Foveal or from any other method. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.runtime.tables.cells import PHOTO_HEADING
from foveal.runtime.tables.photo_matching import clean_path, loose_matches, numeric_ids
from foveal.runtime.tables.table import Table, read_table
from foveal.runtime.terminal import say, warn
from foveal.runtime.text import pluralize, summarize_names, unescape_formula
from foveal.shards.labels import Floats, Labels, Rows, Scale
from foveal.shards.manifest import Manifest
from foveal.shards.store import Store
from foveal.train.data.run_data import RunData
from foveal.train.data.task import Task
from foveal.train.evaluation.predictions_csv import HEADINGS, own_task, with_own_splits
from foveal.train.evaluation.results import NoPhotos, Results, as_repeats, default_task, rows_in
from foveal.train.evaluation.score_columns import LOW_HIGH, Values, read_values
from foveal.train.metrics import PhotoResults
from foveal.train.settings import Settings

UNMATCHED, AMBIGUOUS = -1, -2
# Bare scores count as on the labels' scale if nearly all lie within its ends, give or take a share
# of its length, and their mean is within so many standard deviations of the labels' mean.
NEARLY_ALL, MAX_OVERSHOOT, MAX_BIAS = 0.98, 0.1, 0.5
LABEL_TOLERANCE = 1e-3  # A table may have rounded its copy of a label.


@dataclass(frozen=True)
class TableOptions:
    """The options that settle an ambiguous table."""

    photo_column: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    same_scale: bool | None = None
    root: str | None = None


def read_predictions(
    path: Path, column: str | None, store: Store, splits: Sequence[str], options: TableOptions
) -> Results:
    """The table's predictions for the photos in `splits`. `column` names its column of scores."""
    data = RunData.of(store, [], Settings())
    table = read_table(path, options.encoding, options.decimal, options.photo_column)
    keys = _photo_columns(table, options.photo_column)
    photos, unmatched = _match_photos(table, keys, data.labels.ids, store.manifest, options.root)
    # Other rows, such as one of totals, are named but not read.
    matched = np.flatnonzero(photos != UNMATCHED)
    table, photos = table.take(matched), photos[matched]
    values = read_values(table, keys, column, store.manifest.scale.ratings)
    given = np.flatnonzero(~np.isnan(values.scores) & data.labels.has_label[photos])
    if not len(given):
        raise NoPhotos(f"{path} has no prediction for any labelled photo in {store.folder}.")
    table, photos, values = table.take(given), photos[given], values.take(given)

    is_own = table.has_headings(HEADINGS)
    _check_against_labels(table, values.scores, data.labels.scores[photos], is_own)
    task, mean_target = _task(table, values, store, data.labels.take(photos), options.same_scale)
    if is_own:
        data = with_own_splits(data, table, photos)
    wanted = rows_in(data, splits, task)
    # Foveal's own file may be of another data set, whose train split its run never saw.
    heading, mark = ("trained on", "1") if is_own else ("split", "train")
    stated = _column(table, heading)

    runs, repeats = (_column(table, "run") if is_own else []) or [""] * len(photos), {}
    for run in dict.fromkeys(runs):
        rows = np.flatnonzero(np.array(runs) == run)
        row_of = _row_of_each_photo(table, rows, photos, values, data.labels)[wanted]
        if not len(found := row_of[row_of != UNMATCHED]):
            raise NoPhotos(
                f"{path} has no prediction for any photo in the split {', '.join(splits)}. "
                "Choose another --split, such as all."
            )
        labels, own = data.labels.take(photos[found]), values.take(found)
        outcomes = PhotoResults.of(task, labels, own.probabilities, own.scores)
        repeats[run] = Results(
            model=path.name + (f":{column}" if column else ""),
            protocol=data.protocol,
            scale=store.manifest.scale,
            labels=labels,
            repeats={"": outcomes if is_own else outcomes.with_correlations()},
            output_names=values.output_names,
            task=task,
            mean_target=mean_target,
            trained_on=np.array(stated)[found] == mark if stated else None,
            missing=data.labels.take(wanted[row_of == UNMATCHED]).ids,
            unmatched=unmatched,
            pairs_touching=data.pairs_touching(splits),
        )
        if is_own and (folds := _column(table, "fold")):  # Each fold trained on the others.
            first, second = np.array(folds)[found][labels.pairs.rows.T]
            repeats[run] = repeats[run].take_pairs(first == second)
    _report_gaps(path, results := as_repeats(repeats), splits)
    return results


def _column(table: Table, heading: str) -> list[str]:
    """The column's cells in lower case, or none if the table lacks it."""
    columns = table.matching(heading)
    return list(map(str.lower, table.column(columns[0]))) if columns else []


def _photo_columns(table: Table, name: str | None) -> list[int]:
    """The column that `name` gives, or else every one that may name photos."""
    if name:
        return [table.named(name, "--photo-column")]
    headed = table.matching(f"{PHOTO_HEADING}|id|name|key")
    return list(dict.fromkeys(headed + table.file_columns())) or [0]


def _match_photos(
    table: Table, columns: list[int], ids: Sequence[str], manifest: Manifest, root: str | None
) -> tuple[Rows, list[str]]:
    """Each row's index in `ids` or else UNMATCHED, and the names in the rows that are unmatched."""
    root = root or (manifest.label_source.root_name if manifest.label_source else "")
    read = list if manifest.dataset == "folder" else numeric_ids
    found = {n: _find(read(table.column(n)), ids, root) for n in columns}
    for a, b in combinations(columns, 2):
        if ((found[a] != found[b]) & (found[a] >= 0) & (found[b] >= 0)).any():
            table.only([a, b], "--photo-column")  # This stops, and asks for a choice.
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
    names, unmatched = table.column(best), np.flatnonzero(photos == UNMATCHED).tolist()
    return photos, [names[row] or table.place(row) for row in unmatched]


def _find(cells: list[str], ids: Sequence[str], root_name: str) -> Rows:
    rows = {photo: row for row, photo in enumerate(ids)}
    names = [cell if cell in rows else clean_path(unescape_formula(cell)) for cell in cells]
    for name, fits in loose_matches(set(names).difference(rows), ids, root_name).items():
        rows[name] = rows[min(fits)] if len(fits) == 1 else AMBIGUOUS
    return np.array([rows.get(name, UNMATCHED) for name in names], np.intp)


def _row_of_each_photo(
    table: Table, rows: Rows, photos: Rows, values: Values, labels: Labels
) -> Rows:
    """For each of the store's photos, its row among `rows` or else UNMATCHED."""
    row_of = np.full(len(labels), UNMATCHED)
    named, firsts = np.unique(photos[rows], return_index=True)
    row_of[named] = rows[firsts]
    numbers = np.column_stack([values.scores, values.probabilities])
    if len(conflicts := rows[(numbers[rows] != numbers[row_of[photos[rows]]]).any(axis=1)]):
        photo = photos[conflicts[0]]
        raise FovealError(
            f"{table.place(conflicts[0])} gives the photo {labels.ids[photo]} another prediction "
            f"than {table.place(row_of[photo], private=True)} does. Keep one of the rows."
        )
    return row_of


def _check_against_labels(table: Table, scores: Floats, labels: Floats, is_own: bool) -> None:
    """Warn of signs that this is the wrong column, or the wrong store."""
    if np.allclose(scores, labels, atol=LABEL_TOLERANCE):
        warn(f"The scores in {table} equal the labels. For another column, give {table}:COLUMN.")
    actual = table.numbers([table.named("actual", "")])[:, 0] if is_own else labels
    if not np.allclose(actual, labels, atol=LABEL_TOLERANCE, equal_nan=True):
        warn(
            f"{table} was written for other labels than the store's, which are used. "
            "Check that --shards has the same photos, and not only the same names."
        )


def _task(
    table: Table, values: Values, store: Store, labels: Labels, same_scale: bool | None
) -> tuple[Task | None, list[float]]:
    """The task that the predictions answer, or None if they are on another scale."""
    scale, scores, bins = store.manifest.scale, values.scores, values.bins
    # On a scale from 0 to 1, those two bins are the ratings themselves.
    is_classifier = bins == LOW_HIGH and scale.ratings != LOW_HIGH
    task, mean_target = default_task(store, is_classifier=is_classifier)
    own = own_task(table, task, labels, scores) if table.has_headings(HEADINGS) else None
    if same_scale and len(bins) not in (0, task.outputs):
        raise FovealError(
            f"{table} has a distribution over {len(bins)} ratings, and the store's {scale} have "
            f"{task.outputs}. Leave out --same-scale."
        )
    if same_scale is None:
        if is_classifier:  # Only Foveal's own file says which photos it counts as high.
            same_scale = own is not None
        elif bins:
            same_scale = values.output_names == task.output_names
        else:
            same_scale = _looks_on_scale(table, scores, labels, scale)
    return (own or task) if same_scale else None, mean_target


def _looks_on_scale(table: Table, scores: Floats, labels: Labels, scale: Scale) -> bool:
    if not (scored := labels.has_score).any():
        return False
    low, high, actual = scale.ratings[0], scale.ratings[-1], labels.scores[scored]
    margin, bias = MAX_OVERSHOOT * (high - low), abs(scores[scored].mean() - actual.mean())
    inside = ((low - margin <= scores) & (scores <= high + margin)).mean()
    fits = bool(inside >= NEARLY_ALL and bias <= MAX_BIAS * actual.std())
    taken, other = (
        ("the scale of", "--other-scale") if fits else ("another scale than", "--same-scale")
    )
    say(
        f"{table} has scores from {scores.min():.3g} to {scores.max():.3g}, which are taken to be "
        f"on {taken} the store's {scale}. If that is wrong, add {other}."
    )
    return fits


def _report_gaps(path: Path, results: Results, splits: Sequence[str]) -> None:
    if missing := results.missing:
        total = pluralize(len(missing) + len(results.labels), "photo")
        warn(
            f"{path} has no prediction for {len(missing):,} of the {total} in the split "
            f"{', '.join(splits)}, so the figures are missing them: {summarize_names(missing, 10)}."
        )
    if unmatched := results.unmatched:
        count = pluralize(len(unmatched), "row")
        warn(f"No photo in the store fits {count} of {path}: {summarize_names(unmatched, 10)}.")
    if results.trained_on is not None:
        held_out = np.array(results.labels.splits) != "train"
        if count_seen := int((results.trained_on & held_out).sum()):
            warn(
                f"{path} says that its method trained on {pluralize(count_seen, 'held-out photo')}"
                ", which inflates the results."
            )
