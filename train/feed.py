"""Brings a model its pictures from the shards."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.runtime.devices import CPU
from foveal.runtime.terminal import progress
from foveal.runtime.threads import core_count, map_ahead
from foveal.runtime.transfers import stacked
from foveal.shards.labels import Floats, Rows
from foveal.shards.reader import Reader
from foveal.train import ranks
from foveal.train.inputs import picture
from foveal.train.loading import in_processes, process_count
from foveal.train.models.base import Model
from foveal.train.schedule import Step, split_rows

PREDICTION_BATCH = 16
MOST_THREADS = 16
PICTURE_BYTES = 224 * 224 * 3

Features = list[list[Tensor]]  # Of each input of each column.
Table = NDArray[np.float32]  # A row for each photo.


class Feed:
    """Decodes ahead of the device."""

    def __init__(self, model: Model, reader: Reader, device: torch.device) -> None:
        self.model, self.reader, self.device = model, reader, device
        threads = 1 if device.type == "cpu" else min(MOST_THREADS, core_count())
        self._on_threads = partial(map_ahead, threads=threads, ahead=threads + 1)

    def drawn(self, steps: Sequence[Step]) -> Iterator[list[Tensor]]:
        """For each step, each column's input on the device."""

        def load(step: Step, ready_for: torch.device) -> list[Tensor]:
            if not len(step.rows):
                return []
            return [
                self._load([column[draw] for draw in draws], step.rows, ready_for)
                for column, draws in zip(self.model.columns, step.draws, strict=True)
            ]

        batch_bytes = PICTURE_BYTES * max((step.draws.size for step in steps), default=0)
        if count := process_count(self.device, batch_bytes):
            # A forked process may not touch CUDA, so its batches are pinned on arrival.
            batches = in_processes(partial(load, ready_for=CPU), steps, count, self.device)
        else:
            batches = self._on_threads(partial(load, ready_for=self.device), steps)
        for pictures in batches:
            yield [self._to_device(batch) for batch in pictures]

    def every(self, batches: Sequence[Rows]) -> Iterator[Features]:
        """For each batch, the features of all the inputs of each column."""

        def load(rows: Rows) -> list[list[Tensor]]:
            return [
                [self._load([name] * len(rows), rows, self.device) for name in c]
                for c in self.model.columns
            ]

        for pictures in self._on_threads(load, batches):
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

    def _to_device(self, batch: Tensor) -> Tensor:
        return batch.to(self.device, non_blocking=True)

    def _load(self, names: Sequence[str], rows: Rows, ready_for: torch.device) -> Tensor:
        pictures = [
            picture(name, partial(self.reader.read, row=row))
            for name, row in zip(names, rows, strict=True)
        ]
        return stacked(pictures, ready_for)

    def _encode(self, column: int, pictures: Tensor) -> Tensor:
        return self.model.features(column, self._to_device(pictures))
