"""The photos, views and splits of a store that one run uses, and the copies that cross splits."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.shards.copies.search import find_copies
from foveal.shards.copies.signatures import FLAT_SIGNATURE, Signatures, from_bytes
from foveal.shards.copies.twins import HELD_OUT, describe_copy, in_same_group, training_twins
from foveal.shards.labels import Labels, Rows
from foveal.shards.reader import Reader
from foveal.shards.store import Store
from foveal.train.data.protocols import LEFT_OUT, apply_protocol, describe_protocol
from foveal.train.data.task import Task
from foveal.train.settings import Settings

Leaks = dict[int, str]  # For each row, a description that names the photo and its copy.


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
        """The labelled photos in these splits, less any that the task leaves out.

        A pair is a label only if both its photos are in them.
        """
        inside = np.isin(self.labels.splits, list(splits))
        pairs, chosen = self.labels.pairs.rows, inside & self.labels.has_score
        chosen[pairs[inside[pairs].all(axis=1)]] = True
        return np.flatnonzero(chosen & task.usable(self.labels) if task else chosen)

    def pairs_touching(self, splits: Collection[str]) -> int:
        """How many pairs have one photo or both in these splits."""
        inside = np.isin(self.labels.splits, list(splits)) | ("all" in splits)
        return int(inside[self.labels.pairs.rows].any(axis=1).sum())

    def digests(self, rows: Rows) -> list[str]:
        return [self.reader.digests[row] for row in rows]

    @cached_property
    def signatures(self) -> Signatures:
        return self.store.signatures()

    def leave_out(self, rows: Iterable[int]) -> None:
        """Take these photos out of their splits, for this run only."""
        for row in rows:
            self.labels.splits[row] = LEFT_OUT

    def copies_of_held_out(self) -> Leaks:
        """The training photos that are copies of validation or test photos."""
        train, held_out = self.rows(["train"]), self.rows(HELD_OUT)
        return training_twins(self.reader, self.signatures, train, held_out, self.store.folder)

    def copies_of_trained(
        self, rows: Rows, trained_on: Mapping[str, bytes], cleared: Collection[str] = ()
    ) -> Leaks:
        """The photos among `rows` that are copies of a model's training photos.

        `trained_on` maps digests to signatures. Photos whose digests are in `cleared` are known to
        have no near copy there.
        """
        digests, known, cleared = self.reader.digests, list(trained_on), set(cleared)
        copy_of = {row: digests[row] for row in rows.tolist() if digests[row] in trained_on}
        unknown = [r for r in rows.tolist() if r not in copy_of and digests[r] not in cleared]
        if unknown and any(signature != FLAT_SIGNATURE for signature in trained_on.values()):
            trained = from_bytes(b"".join(trained_on.values()))
            copies, _ = find_copies(self.signatures[unknown], trained)
            copy_of |= {row: known[n] for row, n in zip(unknown, copies, strict=True) if n >= 0}
        training_rows = {digests[row]: row for row in self.rows(["train"])}
        return {
            row: describe_copy(self.reader, row, training_rows.get(copy_of[row]))
            for row in sorted(copy_of)
        }

    def with_known_signatures(self, trained_on: dict[str, bytes]) -> dict[str, bytes]:
        """Fill in signatures from the store, since a version 1 checkpoint has none."""
        rows = enumerate(self.reader.digests)
        return trained_on | {d: bytes(self.signatures[row]) for row, d in rows if d in trained_on}

    def copies_of_validation(self, rows: Rows) -> Leaks:
        """The test photos among `rows` that are copies of validation photos."""
        copy_of = in_same_group(
            self.reader, np.intersect1d(rows, self.rows(["test"])), self.rows(["val"])
        )
        return {
            row: describe_copy(self.reader, row, copy, ", which validates")
            for row, copy in copy_of.items()
        }
