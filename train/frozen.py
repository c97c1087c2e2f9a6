"""While a model's trunks are frozen, their features are computed once and kept."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foveal.runtime.files import PARTIAL_SUFFIX
from foveal.runtime.transfers import send
from foveal.shards.labels import Rows
from foveal.train import ranks
from foveal.train.feed import Features, Feed, Table
from foveal.train.schedule import Step


class CachedFeed(Feed):
    """Serves the features of the sorted `rows` from a (rows, inputs, features) table."""

    def __init__(self, source: Feed, rows: Rows, table: Table) -> None:
        super().__init__(source.model, source.reader, source.device)
        self._rows, self._table = rows, table
        self._starts = np.cumsum([0, *map(len, self.model.columns)])

    def drawn(self, steps: Sequence[Step]) -> Iterator[list[Tensor]]:
        for rows, draws in steps:
            yield [self._fetch(rows, inputs) for inputs in self._starts[:-1, None] + draws]

    def every(self, batches: Sequence[Rows]) -> Iterator[Features]:
        for rows in batches:
            yield [[self._fetch(rows, n) for n in range(*span)] for span in pairwise(self._starts)]

    def _fetch(self, rows: Rows, inputs: Rows | int) -> Tensor:
        features = self._table[np.searchsorted(self._rows, rows), inputs]
        return send(features, self.device)


@contextmanager
def cached(source: Feed, rows: Rows, folder: Path) -> Iterator[CachedFeed]:
    """Computes the features of `rows` once. They lie in a file, so memory stays flat."""

    def side_by_side(features: Features) -> Tensor:
        return torch.stack([batch for column in features for batch in column], dim=1)

    rows = np.unique(rows)
    # It has a name for the other ranks to open, and one that the next run clears after a kill.
    path = folder / f".features{PARTIAL_SUFFIX}"
    try:
        with path.open("xb") if ranks.is_leader() else nullcontext() as file:
            for batch in source.mapped("Computing features", side_by_side, rows):
                if file:
                    file.write(batch.tobytes())
        ranks.wait_for_all()
        table = np.memmap(path, np.float32, "r", shape=(len(rows), *batch.shape[1:]))
        yield CachedFeed(source, rows, table)
        ranks.wait_for_all()  # Over a network, a deleted file is gone even for those who read it.
    finally:
        if ranks.is_leader():
            path.unlink(missing_ok=True)
