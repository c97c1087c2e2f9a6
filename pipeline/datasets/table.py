"""The table that a data set's labels come from, which may span several files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from foveal.pipeline.datasets.dataset import DatasetSpec
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location
from foveal.runtime.tables.table import NotLabels, Table, read_table
from foveal.runtime.text import summarize_names

OUTPUT_HEADINGS = (
    {"path", "score", "spread", "percentile"},  # foveal score
    {"actual", "predicted", "actual_high", "predicted_high"},  # train evaluate
    {"row", "column", "value", "published"},  # foveal reproduce
    {"checksum", "ids_1", "splits_1"},  # A store's labels
)


@dataclass(frozen=True)
class LabelTable(Table):
    """A table of labels, with the options that say how to read it."""

    source: DatasetSpec


def read_tables(paths: Sequence[Location], source: DatasetSpec) -> LabelTable:
    return stack([_read_table(path, source) for path in paths])


def stack(tables: Sequence[LabelTable]) -> LabelTable:
    """The files' rows, one file below the other. Their columns may come in any order."""
    whole, paths = tables[0], [table.paths[0] for table in tables]
    for index, part in enumerate(tables[1:], 1):
        old, new = np.char.lower(whole.header), np.char.lower(part.header)
        if sorted(old) != sorted(new):
            odd = summarize_names(sorted(map(str, np.setxor1d(old, new))) or part.header)
            raise FovealError(f"Give {paths[0]} and {part} the same columns. They differ in {odd}.")
        order = new.argsort(kind="stable")[old.argsort(kind="stable").argsort()]
        origins = np.vstack([whole.origins, np.add(part.origins, (index, 0))])
        whole = replace(whole, grid=np.vstack([whole.grid, part.grid[:, order]]), origins=origins)
    return replace(whole, paths=paths)


def _read_table(path: Location, source: DatasetSpec) -> LabelTable:
    def refuse_own_output(top: list[list[str]]) -> None:
        for headings, row in product(OUTPUT_HEADINGS, top):
            if headings.issubset(row) and source.label_column not in set(row) - headings:
                advice = "Give people's ratings with --labels."
                raise NotLabels(f"{path} is Foveal's own output. {advice}")

    options = source.encoding, source.decimal, source.photo_column
    return LabelTable(**vars(read_table(path, *options, refuse_own_output)), source=source)
