"""The photos, views and splits of a store that one run uses."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.shards.copies.signatures import Signatures
from foveal.shards.labels import Labels, Rows
from foveal.shards.reader import Reader
from foveal.shards.store import Store
from foveal.train.data.protocols import LEFT_OUT, apply_protocol, describe_protocol
from foveal.train.data.task import Task
from foveal.train.settings import Settings


@dataclass(frozen=True)
class RunData:
    """A reader of the run's views, and labels with the splits of the run's protocol.

    A row is a photo's index in both. `protocol` says in words how the splits were made.
    """

    store: Store
    reader: Reader
    labels: Labels
    protocol: str

    @classmethod
    def of(cls, store: Store, views: list[str], settings: Settings) -> Self:
        if store.manifest.scale.kind == "none":
            raise FovealError(
                f"{store.folder} has no labels. Run its pipeline build-shards command again, "
                "with --labels naming your table of ratings."
            )
        reader = store.reader(views)
        splits = apply_protocol(reader.labels, store.manifest, settings)
        protocol = describe_protocol(settings, store.manifest)
        return cls(store, reader, replace(reader.labels, splits=splits), protocol)

    def rows(self, splits: Collection[str], task: Task | None = None) -> Rows:
        """The labelled photos in these splits, less any that the task leaves out."""
        chosen = np.isin(self.labels.splits, list(splits)) & ~np.isnan(self.labels.scores)
        return np.flatnonzero(chosen & task.usable(self.labels) if task else chosen)

    def digests(self, rows: Rows) -> list[str]:
        return [self.reader.digests[row] for row in rows]

    @cached_property
    def signatures(self) -> Signatures:
        return self.store.signatures()

    def leave_out(self, rows: Iterable[int]) -> None:
        """Take these photos out of their splits, for this run only."""
        for row in rows:
            self.labels.splits[row] = LEFT_OUT
