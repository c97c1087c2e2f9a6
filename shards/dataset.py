"""A store's samples as a map-style data set. It suits torch's DataLoader, and needs no torch."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from foveal.shards.labels import Rows
from foveal.shards.reader import Reader


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Samples by position. It holds no open file, so worker processes can inherit or pickle it."""

    reader: Reader
    views: Sequence[str]
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        row = int(self.rows[operator.index(index)])
        sample = self.reader.sample(self.views, row)
        # A DataLoader cannot batch None.
        if sample["votes"] is None:
            sample["votes"] = np.full_like(self.reader.labels.votes[row], np.nan)
        if sample["score"] is None:
            sample["score"] = np.nan
        return sample
