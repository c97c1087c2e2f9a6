"""What a reader is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from foveal.runtime.urls import Listed, Location
from foveal.shards.labels import Labels, Scale, Skip


@dataclass(frozen=True)
class Source:
    """A data set as the user named it. The options after `labels` settle ambiguous tables."""

    dataset: str
    root: Location
    labels: Location | None = None
    scale: str | None = None
    decimal: str | None = None
    photo_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    encoding: str | None = None
    test_list: Location | None = None


@dataclass(frozen=True)
class Dataset:
    """Every row that was read is either in `labels` or in `skipped`.

    `files` runs parallel to `labels.ids` and holds paths relative to the root.
    """

    scale: Scale
    labels: Labels
    files: list[str]
    skipped: list[Skip]
    protocol: str
    notes: list[str]
    listed: Mapping[str, Listed] = field(default_factory=dict)  # By file, in object storage.
