"""Brings a model its inputs: pictures from the shards, or cached features for frozen trunks."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.runtime.terminal import progress
from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.labels import Floats, Rows
from foveal.shards.reader import Reader
from foveal.train.inputs import picture
from foveal.train.models.base import Model

PREDICTION_BATCH = 16
MOST_THREADS = 16


class Step(NamedTuple):
    rows: Rows
    draws: Rows  # (columns, N): which of each column's inputs each photo shows.


class Feed:
    """Decodes on threads, ahead of the device."""

    def __init__(self, model: Model, reader: Reader, device: torch.device) -> None:
        self.model, self.reader, self.device = model, reader, device
        self._threads = 1 if device.type == "cpu" else min(MOST_THREADS, core_count())

    def drawn(self, steps: Sequence[Step]) -> Iterator[list[Tensor]]:
        """For each step, each column's input on the device."""

        def load(step: Step) -> list[Tensor]:
            return [
                self._load([column[draw] for draw in draws], step.rows)
                for column, draws in zip(self.model.columns, step.draws, strict=True)
            ]

        for pictures in map_ahead(load, steps, self._threads, self._threads + 1):
            yield [self.to_device(batch) for batch in pictures]

    def every(self, batches: Sequence[Rows]) -> Iterator[list[list[Tensor]]]:
        """For each batch, the features of all the inputs of each column."""

        def load(rows: Rows) -> list[list[Tensor]]:
            return [
                [self._load([name] * len(rows), rows) for name in c] for c in self.model.columns
            ]

        for pictures in map_ahead(load, batches, self._threads, self._threads + 1):
            yield [
                [self._encode(n, batch) for batch in column] for n, column in enumerate(pictures)
            ]

    @torch.no_grad()
    def predict(self, rows: Rows) -> Floats:
        """(N, outputs) probabilities."""
        found = [self.model.predict(batch).cpu() for batch in self.watched("Predicting", rows)]
        return torch.cat(found).double().numpy()

    def watched(self, title: str, rows: Rows) -> Iterator[list[list[Tensor]]]:
        with progress(title, len(rows)) as advance:
            for features in self.every(split_rows(rows, PREDICTION_BATCH)):
                yield features
                advance(len(features[0][0]))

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
    """Computes the features of `rows` once. They lie in a file, so memory stays flat."""

    def __init__(self, source: Feed, rows: Rows, folder: Path) -> None:
        super().__init__(source.model, source.reader, source.device)
        self._rows = np.unique(rows)
        self._starts = np.cumsum([0, *map(len, self.model.columns)])
        with tempfile.TemporaryFile(dir=folder) as file, torch.no_grad():
            for features in source.watched("Computing features", self._rows):
                inputs = [batch for column in features for batch in column]
                file.write(torch.stack(inputs, dim=1).cpu().numpy().tobytes())
            file.flush()
            self._table = np.memmap(file, np.float32, "r").reshape(len(self._rows), len(inputs), -1)

    def drawn(self, steps: Sequence[Step]) -> Iterator[list[Tensor]]:
        for rows, draws in steps:
            yield [self._fetch(rows, inputs) for inputs in self._starts[:-1, None] + draws]

    def every(self, batches: Sequence[Rows]) -> Iterator[list[list[Tensor]]]:
        for rows in batches:
            yield [[self._fetch(rows, n) for n in range(*span)] for span in pairwise(self._starts)]

    def _fetch(self, rows: Rows, inputs: Rows | int) -> Tensor:
        features = self._table[np.searchsorted(self._rows, rows), inputs]
        return self.to_device(torch.from_numpy(np.array(features)))


def split_rows(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
