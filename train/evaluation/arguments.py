"""What an argument of `evaluate` or `compare` names: a run, a series of runs or a table."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from foveal.runtime.run_files import is_run
from foveal.runtime.storage import locate, on_disk
from foveal.shards.store import Store
from foveal.train.builtin import NAMES
from foveal.train.evaluation.prediction_table import TableOptions, read_predictions
from foveal.train.evaluation.results import Results

NOT_CSV_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *NOT_CSV_SUFFIXES)


@dataclass(frozen=True)
class Method:
    """`NAME=PATH:COLUMN`, of which only the path is needed, and only a table takes a column."""

    name: str
    path: Path
    column: str | None

    @classmethod
    def parse(cls, text: str, *, may_have_name: bool = True) -> Self:
        """A path that exists is taken whole, since runs are often named like `lr=0.1`."""
        name, _, rest = text.partition("=")
        path, column = _split_column(text)
        if not (may_have_name and name and rest) or os.path.lexists(path):
            return cls(text, on_disk(locate(path)), column)
        path, column = _split_column(rest)
        home = os.path.expanduser(path)  # noqa: PTH111 - Path would break a URL
        return cls(name, on_disk(locate(home)), column)

    @property
    def is_table(self) -> bool:
        """A file with a table's suffix, or any other file that is not a checkpoint."""
        if self.path.suffix.lower() in TABLE_SUFFIXES:
            return not self.path.is_dir()
        return self.path.is_file() and not is_run(self.path) and str(self.path) not in NAMES


def _split_column(text: str) -> tuple[str, str | None]:
    path, _, column = text.rpartition(":")
    has_column = path.lower().endswith(TABLE_SUFFIXES) and not os.path.lexists(text)
    return (path, column) if has_column else (text, None)


def results_of(
    methods: Sequence[Method],
    store: Store,
    split: Sequence[str],
    device: str,
    keep_copies: bool,
    **table_options: Any,
) -> list[Results]:
    """Each method's predictions. Tables are read, and runs checked, before any model runs."""
    tables = [method for method in methods if method.is_table]
    options = TableOptions(**table_options)
    found = {m: read_predictions(m.path, m.column, store, split, options) for m in tables}
    if runs := [method for method in methods if method not in found]:
        # Only here, so that tables do not wait for torch.
        from foveal.train.evaluation.folds_and_seeds import predict_series, runs_in
        from foveal.train.evaluation.predictions import Predictor

        predictor = Predictor(store, device, keep_copies)
        if len(folders := [run for method in runs for run in runs_in(method.path)]) > 1:
            for run in folders:
                predictor.check(run)
        found |= {method: predict_series(method.path, predictor, split) for method in runs}
    return [found[method] for method in methods]
