"""Comparisons of two photos, which are labels beside scores or in their place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Pairs:
    """The (pairs, 2) rows of two photos in a table of labels, and the votes that each one won.

    A tie is half a vote for each.
    """

    rows: Rows = field(default_factory=lambda: np.zeros((0, 2), np.intp))
    votes: Floats = field(default_factory=lambda: np.zeros((0, 2)))

    @classmethod
    def summed(cls, rows: ArrayLike, votes: ArrayLike) -> Self:
        """One pair for all the comparisons of the same two photos, in either order."""
        rows = np.array(rows, np.intp).reshape(-1, 2)
        order = rows.argsort(axis=1)
        distinct, places = np.unique(np.sort(rows), axis=0, return_inverse=True)
        totals = np.zeros(distinct.shape)
        np.add.at(totals, places, np.take_along_axis(np.reshape(votes, (-1, 2)), order, axis=1))
        return cls(distinct, totals)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def shares(self) -> Floats:
        """(pairs, 2): each photo's share of the votes."""
        return self.votes / self.votes.sum(axis=1, keepdims=True)

    @cached_property
    def decided(self) -> Rows:
        """The winner's and the loser's row of each pair that is no tie."""
        ordered = np.take_along_axis(self.rows, np.argsort(-self.votes, axis=1), axis=1)
        return ordered[self.votes[:, 0] != self.votes[:, 1]]

    def take(self, kept: ArrayLike) -> "Pairs":
        """The pairs that a mask keeps."""
        kept = np.asarray(kept)
        return Pairs(self.rows[kept], self.votes[kept])

    def among(self, rows: Sequence[int] | Rows, count: int) -> "Pairs":
        """The pairs with both photos among these rows of `count`, renumbered in their order."""
        places = np.full(count, -1)
        places[rows] = np.arange(len(rows))
        renumbered = Pairs(places[self.rows], self.votes)
        return renumbered.take((renumbered.rows >= 0).all(axis=1))

    def linked(self, keys: list[str]) -> list[str]:
        """Each photo's key, or the least key of the photos that pairs and keys link it to.

        Where over a tenth of the photos are linked, they keep their own, or none could be held out.
        """
        from scipy.sparse import coo_array, csgraph  # Slow to import.

        names, nodes = np.unique(keys, return_inverse=True)
        links = coo_array((np.ones(len(self)), tuple(nodes[self.rows].T)), shape=(len(names),) * 2)
        _, parts = csgraph.connected_components(links, directed=False)
        least, parts = names[np.unique(parts, return_index=True)[1]], parts[nodes]
        is_small = np.bincount(parts)[parts] <= max(2, len(keys) / 10)
        return np.where(is_small, least[parts], keys).tolist()
