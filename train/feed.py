"""Brings a model its inputs: pictures from the shards, or cached features for frozen trunks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.runtime.files import PARTIAL_SUFFIX
from foveal.runtime.terminal import progress
from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.labels import Floats, Rows
from foveal.shards.reader import Reader
from foveal.train import ranks
from foveal.train.inputs import picture
from foveal.train.models.base import Model

PREDICTION_BATCH = 16
MOST_THREADS = 16

Features = list[list[Tensor]]  # Of each input of each column.
Table = NDArray[np.float32]  # A row for each photo.


class Step(NamedTuple):
    rows: Rows
    draws: Rows  # (columns, N): which of each column's inputs each photo shows.

    def own_share(self) -> "Step":
        share = ranks.own_share(len(self.rows))
        return Step(self.rows[share], self.draws[:, share])


class Feed:
    """Decodes on threads, ahead of the device."""

    def __init__(self, model: Model, reader: Reader, device: torch.device) -> None:
        self.model, self.reader, self.device = model, reader, device
        self._threads = 1 if device.type == "cpu" else min(MOST_THREADS, core_count())

    def drawn(self, steps: Sequence[Step]) -> Iterator[list[Tensor]]:
        """For each step, each column's input on the device."""

        def load(step: Step) -> list[Tensor]:
            if not len(step.rows):
                return []
            return [
                self._load([column[draw] for draw in draws], step.rows)
                for column, draws in zip(self.model.columns, step.draws, strict=True)
            ]

        for pictures in map_ahead(load, steps, self._threads, self._threads + 1):
            yield [self.to_device(batch) for batch in pictures]

    def every(self, batches: Sequence[Rows]) -> Iterator[Features]:
        """For each batch, the features of all the inputs of each column."""

        def load(rows: Rows) -> list[list[Tensor]]:
            return [
                [self._load([name] * len(rows), rows) for name in c] for c in self.model.columns
            ]

        for pictures in map_ahead(load, batches, self._threads, self._threads + 1):
            yield [
                [self._encode(n, batch) for batch in column] for n, column in enumerate(pictures)
            ]

    def predict(self, rows: Rows) -> Floats:
        """(N, outputs) probabilities."""
        found = self.mapped("Predicting", self.model.predict, rows)
        return np.concatenate(list(found), dtype=np.float64)

    @torch.no_grad()
    def mapped(
        self, title: str, function: Callable[[Features], Tensor], rows: Rows
    ) -> Iterator[Table]:
        """A function of the rows' features, batch by batch. The ranks share the batches out."""

        def work(batches: Sequence[Rows]) -> Iterator[Table]:
            return (function(features).cpu().numpy() for features in self.every(batches))

        with progress(title, len(rows)) as advance:
            for result in ranks.spread(work, split_rows(rows, PREDICTION_BATCH)):
                yield result
                advance(len(result))

    def to_device(self, batch: Tensor) -> Tensor:
        return batch.to(self.device, non_blocking=True)

    def _load(self, names: Sequence[str], rows: Rows) -> Tensor:
        pictures = [
            picture(name, partial(self.reader.read, row=row))
            for name, row in zip(names, rows, strict=True)
        ]
        batch = torch.from_numpy(np.stack(pictures))
        return batch.pin_memory() if self.device.type == "cuda" else batch

    def _encode(self, column: int, pictures: Tensor) -> Tensor:
        return self.model.features(column, self.to_device(pictures))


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
        return self.to_device(torch.from_numpy(np.array(features)))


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


def split_rows(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
