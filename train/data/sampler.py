"""Chooses the photos of each training step. The seed decides them, so a run can resume."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foveal.shards.labels import Rows
from foveal.shards.reader import Reader
from foveal.train import distributed
from foveal.train.data.augmentation import ORIGINAL, Variant
from foveal.train.models.base import Columns


class BatchPlan(NamedTuple):
    """The photos of one training step, and the input that each column takes for each."""

    rows: Rows
    draws: Rows  # (columns, N): an index into each column's inputs.
    variants: list[Variant]

    def rank_slice(self) -> "BatchPlan":
        """This rank's part of the batch."""
        share = distributed.rank_slice(len(self.rows))
        return BatchPlan(self.rows[share], self.draws[:, share], self.variants[share])


def sample_epoch(
    reader: Reader,
    rows: Rows,
    columns: Columns,
    batch_size: int,
    rng: np.random.Generator,
    variants: Sequence[Variant] = (ORIGINAL,),
) -> list[BatchPlan]:
    """Every row once, in a random order, as a random variant and with a random input per column."""
    batches = split_rows(reader.shuffled(rows, rng), batch_size)
    draws = [np.stack([rng.integers(len(each), size=len(b)) for each in columns]) for b in batches]
    # These come last, so that runs with and without augmentation see the same batches.
    chosen = ([variants[n] for n in rng.integers(len(variants), size=len(b))] for b in batches)
    return list(map(BatchPlan, batches, draws, chosen))


def split_rows(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
