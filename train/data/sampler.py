"""Chooses the photos of each training step. The seed decides them, so a run can resume."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foveal.shards.labels import Floats, Labels, Rows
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
    order: Rows,
    columns: Columns,
    batch_size: int,
    rng: np.random.Generator,
    variants: Sequence[Variant] = (ORIGINAL,),
) -> list[BatchPlan]:
    """The rows in `order`, each as a random variant and with a random input for each column."""
    batches = split_rows(order, batch_size)
    draws = [np.stack([rng.integers(len(each), size=len(b)) for each in columns]) for b in batches]
    # These come last, so that runs with and without augmentation see the same batches.
    chosen = ([variants[n] for n in rng.integers(len(variants), size=len(b))] for b in batches)
    return list(map(BatchPlan, batches, draws, chosen))


def in_twos(labels: Labels, rng: np.random.Generator) -> tuple[Rows, Floats]:
    """Each pair's two rows side by side, shuffled among the rows with scores, which go in twos too.

    Also return each row's share of its pair's votes. Two rows with scores both have 0.
    """
    scored = rng.permutation(np.flatnonzero(labels.has_score))
    scored = np.resize(scored, ((len(scored) + 1) // 2, 2))  # An odd count repeats one.
    order = rng.permutation(len(labels.pairs) + len(scored))
    shares = np.concatenate([labels.pairs.shares, np.zeros(scored.shape)])
    return np.concatenate([labels.pairs.rows, scored])[order].ravel(), shares[order].ravel()


def split_rows(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
