"""The input (`DatasetSpec`) and the output (`Dataset`) of every data set reader."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location, ObjectInfo
from foveal.shards.labels import Labels, Scale, Skip
from foveal.shards.manifest import SplitSource
from foveal.shards.splits import Proportions

FOR_SCORES = ("scale", "photo_column", "label_column", "rater_column", "rater")
FOR_PAIRS = ("pair_columns", "winner_codes")
NEED_A_TABLE = (*FOR_SCORES, *FOR_PAIRS, "split_column")


class Protocol(NamedTuple):
    """How the splits were made: as a code, and in words."""

    source: SplitSource
    text: str


@dataclass(frozen=True)
class DatasetSpec:
    """A data set as the user named it. The options after `labels` settle ambiguous tables."""

    dataset: str
    root: Location
    labels: Sequence[Location] = ()
    scale: str | None = None
    decimal: str | None = None
    photo_column: str | None = None
    label_column: str | None = None
    rater_column: str | None = None
    rater: str | None = None
    direction: str | None = None
    zero: str | None = None
    pair_columns: str | None = None
    winner_codes: str | None = None
    split_column: str | None = None
    split_codes: str | None = None
    val_share: str | None = None
    encoding: str | None = None
    test_list: Location | None = None
    stars: bool = False  # With no table, read the stars in the photos and their sidecars.
    stars_only: bool = False  # Read the stars, whatever tables there are.
    one_star: str | None = None
    keep_scale: bool = True  # False lets the labels change a store's scale, with no warning.
    # From the store that is being updated:
    test_ids: Sequence[str] = ()  # Those of the test list that an earlier build read.
    stored_protocol: Protocol | None = None
    stored_scale: Scale | None = None  # The labels are read on it, and must fit it.
    stored_ids: Collection[str] = ()  # These keep their labels even if their files are gone.
    unrated_ids: Collection[str] = ()  # Stored without a label, and so kept without a row.

    def refuse(self, names: Iterable[str], problem: str) -> None:
        """Stop if one of these options is given."""
        for name in names:
            if getattr(self, name):
                option = "--" + name.replace("_", "-")
                raise FovealError(f"{option} {problem} Leave it out, or give {option} ''.")


@dataclass(frozen=True)
class Dataset:
    """A data set's labels and files. Every row that was read is in `labels` or in `skipped`."""

    scale: Scale
    labels: Labels
    files: list[str]  # One for each of `labels.ids`, relative to the root.
    skipped: list[Skip]
    protocol: Protocol
    notes: list[str]
    # The shares of train, val and test that the hash used. A split with a share of 0 was given.
    proportions: Proportions = (0, 0, 0)
    test_ids: Sequence[str] = ()  # Every id of the test list, if one was used.
    tables: Sequence[Location] = ()  # The label files that were read.
    listed: Mapping[str, ObjectInfo] = field(default_factory=dict)  # By file, in object storage.
