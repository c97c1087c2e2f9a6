"""Reads a table of predictions, from Foveal or from any other method. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.runtime.tables.table import Table, read_table
from foveal.runtime.terminal import say, warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.labels import Floats, Labels, Rows, Scale
from foveal.shards.splits import SPLITS
from foveal.shards.store import Store
from foveal.train.data.protocols import LEFT_OUT
from foveal.train.data.run_data import RunData
from foveal.train.data.task import AVA_SCALE, Task
from foveal.train.evaluation.results import NoPhotos, Results, as_repeats, default_task, rows_in
from foveal.train.evaluation.table_columns import (
    EVALUATE_HEADINGS,
    LOW_HIGH,
    Values,
    has_headings,
    read_values,
)
from foveal.train.evaluation.table_photos import UNMATCHED, match_photos, photo_columns
from foveal.train.metrics import CORRELATIONS, PhotoResults
from foveal.train.settings import Settings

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
    keys = photo_columns(table, options.photo_column)
    photos, names = match_photos(table, keys, data.labels.ids, store.manifest, options.root)
    # Other rows, such as one of totals, are named but not read.
    matched = photos != UNMATCHED
    unmatched = [names[row] for row in np.flatnonzero(~matched)]
    table = replace(table, grid=table.grid[matched], origins=table.origins[matched])
    photos = photos[matched]
    values = read_values(table, keys, column, store.manifest.scale.ratings)
    given = np.flatnonzero(~np.isnan(values.scores + data.labels.scores[photos]))
    if not len(given):
        raise NoPhotos(f"{path} has no prediction for any labelled photo in {store.folder}.")

    is_own = has_headings(table, EVALUATE_HEADINGS)
    _check_against_labels(table, values, given, data.labels.scores[photos[given]], is_own)
    task, mean_target = _task(table, values, given, data, photos, options.same_scale)
    if is_own:
        data = _with_own_splits(data, table, given, photos)
    wanted = rows_in(data, splits, task)
    # Foveal's own file may be of another data set, whose train split its run never saw.
    heading, mark = ("trained on", "1") if is_own else ("split", "train")
    stated = _column(table, heading)
    runs = _column(table, "run") if is_own else None

    def results_of(rows: Rows) -> Results:
        row_of = _row_of_each_photo(table, rows, photos, values, data.labels)[wanted]
        if not len(found := row_of[row_of != UNMATCHED]):
            raise NoPhotos(
                f"{path} has no prediction for any photo in the split {', '.join(splits)}. "
                "Choose another --split, such as all."
            )
        labels = data.labels.take(photos[found])
        outcomes = PhotoResults.of(task, labels, values.probabilities[found], values.scores[found])
        if not is_own:
            outcomes = replace(outcomes, names=outcomes.names + CORRELATIONS)
        return Results(
            model=path.name + (f":{column}" if column else ""),
            protocol=data.protocol,
            scale=store.manifest.scale,
            labels=labels,
            repeats={"": outcomes},
            output_names=_output_names(values.bins),
            task=task,
            mean_target=mean_target,
            trained_on=None if stated is None else stated[found] == mark,
            missing=data.labels.take(wanted[row_of == UNMATCHED]).ids,
            unmatched=unmatched,
        )

    parts = {"": given}
    if runs is not None:
        parts = {run: given[runs[given] == run] for run in dict.fromkeys(runs[given].tolist())}
    results = as_repeats({run: results_of(rows) for run, rows in parts.items()})
    _report_gaps(path, results, splits)
    return results


def _check_against_labels(
    table: Table, values: Values, rows: Rows, labels: Floats, is_own: bool
) -> None:
    """Warn of signs that this is the wrong column, or the wrong store."""
    if np.allclose(values.scores[rows], labels, atol=LABEL_TOLERANCE):
        warn(f"The scores in {table} equal the labels. For another column, give {table}:COLUMN.")
    if is_own:
        actual = table.numbers([table.named("actual", "")])[rows, 0]
        if not np.allclose(actual, labels, atol=LABEL_TOLERANCE):
            warn(
                f"{table} was written for other labels than the store's, which are used. "
                "Check that --shards has the same photos, and not only the same names."
            )


def _column(table: Table, heading: str) -> np.typing.NDArray[np.str_] | None:
    columns = table.matching(heading)
    return np.char.lower(table.column(columns[0])) if columns else None


def _output_names(bins: tuple[float, ...]) -> list[str]:
    return ["low", "high"] if bins == LOW_HIGH else [f"{rating:g}" for rating in bins]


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


def _row_of_each_photo(
    table: Table, rows: Rows, photos: Rows, values: Values, labels: Labels
) -> Rows:
    """For each of the store's photos, its row among `rows` or else UNMATCHED."""
    row_of = np.full(len(labels), UNMATCHED)
    named, firsts = np.unique(photos[rows], return_index=True)
    row_of[named] = rows[firsts]
    numbers = np.column_stack([values.scores, values.probabilities])
    for row in rows[(numbers[rows] != numbers[row_of[photos[rows]]]).any(axis=1)]:
        earlier = table.place(row_of[photos[row]], private=True).rpartition(", ")[2]
        raise FovealError(
            f"{table.place(row)} gives the photo {labels.ids[photos[row]]} another prediction "
            f"than {earlier} does. Keep one of the rows."
        )
    return row_of


def _with_own_splits(data: RunData, table: Table, rows: Rows, photos: Rows) -> RunData:
    """Take the splits from a file of `train evaluate`, whose run may have had a protocol."""
    stated, stored = np.array(table.column(table.named("split", "")))[rows], data.labels.splits
    is_known = np.isin(stated, (*SPLITS, LEFT_OUT)).all()
    if not is_known or (stated == np.array(stored)[photos[rows]]).all():
        return data
    splits = dict(zip(photos[rows].tolist(), stated.tolist(), strict=True))
    labelled = len(data.rows(SPLITS))
    say(
        f"{table} has splits of its own, which are used. It has predictions for "
        f"{len(splits):,} of the store's {pluralize(labelled, 'labelled photo')}."
    )
    labels = replace(data.labels, splits=[splits.get(n, LEFT_OUT) for n in range(len(stored))])
    return replace(data, labels=labels, protocol="the table's own")


def _task(
    table: Table, values: Values, rows: Rows, data: RunData, photos: Rows, same_scale: bool | None
) -> tuple[Task | None, list[float]]:
    """The task that the predictions answer, or None if they are on another scale."""
    scale, labels = data.store.manifest.scale, data.labels.take(photos[rows])
    scores, bins = values.scores[rows], values.bins
    is_classifier = bins == LOW_HIGH != scale.ratings
    task, mean_target = default_task(data.store, is_classifier=is_classifier)
    own = _own_task(table, rows, task, labels, scores)
    if same_scale and len(bins) not in (0, task.outputs):
        raise FovealError(
            f"{table} has a distribution over {len(bins)} ratings, and the store's {scale} have "
            f"{task.outputs}. Leave out --same-scale."
        )
    if same_scale is None:
        if is_classifier:  # Only Foveal's own file says which photos it counts as high.
            same_scale = own is not None
        elif bins:
            same_scale = _output_names(bins) == task.output_names
        else:
            same_scale = _looks_on_scale(table, scores, labels, scale)
    return (own or task) if same_scale else None, mean_target


def _own_task(table: Table, rows: Rows, task: Task, labels: Labels, scores: Floats) -> Task | None:
    """`task` with the label rule that made a file of `train evaluate`, if this is one."""
    if not has_headings(table, EVALUATE_HEADINGS):
        return None
    actual, predicted = table.numbers(table.listed("actual_high,predicted_high", ""))[rows].T
    lows = [*labels.scores[actual == 0], *(() if task.is_classifier else scores[predicted == 0])]
    tasks = [task, replace(task, threshold=float(max(lows, default=task.scale.ratings[0])))]
    if task.is_classifier and task.scale == AVA_SCALE:
        tasks.insert(0, replace(task, label_rule="mode"))
    for one in tasks:
        is_high = np.where(one.usable(labels), one.is_high(labels), np.nan)
        if (is_high == actual).all() and (one.predicts_high(scores) == predicted).all():
            return one
    return None


def _looks_on_scale(table: Table, scores: Floats, labels: Labels, scale: Scale) -> bool:
    low, high = scale.ratings[0], scale.ratings[-1]
    margin, bias = MAX_OVERSHOOT * (high - low), abs(scores.mean() - labels.scores.mean())
    inside = ((low - margin <= scores) & (scores <= high + margin)).mean()
    fits = bool(inside >= NEARLY_ALL and bias <= MAX_BIAS * labels.scores.std())
    taken, other = (
        ("the scale of", "--other-scale") if fits else ("another scale than", "--same-scale")
    )
    say(
        f"{table} has scores from {scores.min():.3g} to {scores.max():.3g}, which are taken to be "
        f"on {taken} the store's {scale}. If that is wrong, add {other}."
    )
    return fits
