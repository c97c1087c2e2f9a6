"""The file of `train evaluate --predictions`. Read back, it keeps its run's splits and rule."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from foveal.runtime.files import write_csv
from foveal.runtime.tables.table import Table
from foveal.runtime.terminal import say
from foveal.runtime.text import pluralize
from foveal.shards.labels import AVA_SCALE, Floats, Labels, Rows
from foveal.shards.splits import SPLITS
from foveal.train.data.protocols import LEFT_OUT
from foveal.train.data.run_data import RunData
from foveal.train.data.task import Task
from foveal.train.evaluation.results import Results

HEADINGS = "id", "split", "actual", "predicted", "actual high", "predicted high"


def write_predictions(results: Results, path: Path) -> None:
    """Write each photo's label, prediction and probabilities to a CSV file, for each repeat."""
    labels, rows = results.labels, list[Sequence[object]]()
    for run, outcomes in results.repeats.items():
        columns: dict[str, list[Any]] = {
            "id": labels.ids,
            "split": labels.splits,
            "actual": [None if np.isnan(a) else a for a in outcomes.actual.round(6).tolist()],
            "predicted": outcomes.predicted.round(6).tolist(),
        }
        for name, flags in ("actual", outcomes.is_high), ("predicted", outcomes.predicted_high):
            known = zip(flags, columns[name], strict=True)
            columns[f"{name}_high"] = [
                int(flag) if results.task and score is not None else None for flag, score in known
            ]
        for name, shares in zip(results.output_names, outcomes.probabilities.T, strict=True):
            columns[f"p_{name}"] = shares.round(6).tolist()
        if results.trained_on is not None:
            columns["trained_on"] = results.trained_on.astype(int).tolist()
        if results.folds and labels.pairs:
            columns["fold"] = [results.folds[photo] for photo in labels.ids]
        if len(results.repeats) > 1:
            columns["run"] = [run] * len(labels)
        rows += zip(*columns.values(), strict=True)
    write_csv(path, [list(columns), *rows])


def with_own_splits(data: RunData, table: Table, photos: Rows) -> RunData:
    """Take the splits from the file, whose run may have had a protocol. `photos` are its rows'."""
    stated = table.column(table.named("split", ""))
    if not set(stated) <= {*SPLITS, LEFT_OUT} or stated == data.labels.take(photos).splits:
        return data
    split_of = dict(zip(photos.tolist(), stated, strict=True))
    say(
        f"{table} has splits of its own, which are used. It has predictions for "
        f"{len(split_of):,} of the store's {pluralize(len(data.rows(SPLITS)), 'labelled photo')}."
    )
    splits = [split_of.get(row, LEFT_OUT) for row in range(len(data.labels))]
    return replace(data, labels=replace(data.labels, splits=splits), protocol="the table's own")


def own_task(table: Table, task: Task, labels: Labels, scores: Floats) -> Task | None:
    """`task` with the label rule that gives the file's highs and lows, if any does."""
    actual, predicted = table.numbers(table.listed("actual_high,predicted_high", "")).T
    lows = [*labels.scores[actual == 0], *(() if task.is_classifier else scores[predicted == 0])]
    tasks = [task, replace(task, threshold=float(max(lows, default=task.scale.ratings[0])))]
    if task.is_classifier and task.scale == AVA_SCALE:
        tasks.insert(0, replace(task, label_rule="mode"))
    for one in tasks:
        is_high = np.where(one.usable(labels), one.is_high(labels), np.nan)
        if (is_high == actual)[labels.has_score].all() and (
            one.predicts_high(scores) == predicted
        ).all():
            return one
    return None
