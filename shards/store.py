"""A folder of shards, with its manifest and its table of labels."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.files import inside, write_if_changed
from foveal.runtime.storage import Location, Url, locate, on_disk
from foveal.runtime.terminal import say
from foveal.runtime.text import pluralize, summarize_names
from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.copies.signatures import FLAT_SIGNATURE, Signatures, from_bytes, signature
from foveal.shards.copies.twins import HELD_OUT, training_twins
from foveal.shards.files import Files, open_files
from foveal.shards.labels import Labels, Rows
from foveal.shards.manifest import Manifest
from foveal.shards.reader import Dataset, Reader
from foveal.shards.recipe import digest
from foveal.shards.shard import Shard
from foveal.shards.splits import SPLITS

MANIFEST_NAME = "manifest.json"
LABELS_NAME = "labels.json"

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Store:
    """A folder of shards. `open_shards` opens one, and `samples` and `dataset` read it."""

    folder: Location
    manifest: Manifest
    opened: Files | None = None  # Saves listing a bucket again.
    # A loop may ask for the training samples in every epoch, and the search can take seconds.
    _twins: dict[str, list[int]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def files(self) -> Files:
        return self.opened or open_files(self.folder)

    @cached_property
    def all_shards(self) -> list[Shard]:
        """All shards, including those whose photos have all been removed."""
        plans = enumerate(self.manifest.plan)
        return [Shard(self.files, number, plan, self.manifest.recipe) for number, plan in plans]

    @property
    def shards(self) -> list[Shard]:
        """The shards that have photos. An emptied shard stays in the plan to keep the numbering."""
        return [shard for shard in self.all_shards if shard.plan.ids]

    def save(self, labels: Labels | None = None) -> None:
        """Write the manifest and, if given, the labels."""
        folder = on_disk(self.folder)
        write_if_changed(inside(folder, MANIFEST_NAME), self.manifest.to_json())
        if labels is not None:
            write_if_changed(inside(folder, LABELS_NAME), labels.to_json())

    def labels(self) -> Labels:
        """The labels of every planned photo, including any that ingest then skipped."""
        return _parse(self.files, LABELS_NAME, Labels.from_json)

    def reader(self, views: Sequence[str]) -> Reader:
        """Random access to these views, which must be fresh in every shard."""
        return Reader(self.shards, self.manifest.recipe, self.labels(), views)

    def signatures(self) -> Signatures:
        """A signature for each stored photo, in the reader's order.

        Version 1 stores hold none, so theirs are computed from `resized` or another fresh view.
        """
        stored = [shard.signatures() for shard in self.shards]
        if None not in stored:
            return from_bytes(b"".join(filter(None, stored)))
        fresh = [
            view
            for stage, spec in self.manifest.recipe.stages.items()
            if not any(shard.unfinished([stage]) for shard in self.shards)
            for view in spec.writes
            if spec.writes[view].kind in ("image", "map")
        ]
        reader = self.reader(fresh[:1])

        def compute(row: int) -> bytes:
            return signature(reader.read(fresh[0], row)) if fresh else FLAT_SIGNATURE

        return from_bytes(b"".join(map_ahead(compute, range(len(reader.labels)), core_count(), 64)))

    def samples(
        self, views: Sequence[str], split: str | None = None, *, keep_copies: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Iterate over the photos, in the store's order.

        Args:
            views: The names of the views to load, such as `["resized"]`. It may be empty.
            split: "train", "val" or "test", or None for every photo.
            keep_copies: Whether "train" keeps the copies of validation and test photos.

        Returns:
            A dict for each photo, with `id`, `split`, `votes`, `score` and an array for each view.
            `votes` is None where the source has no histogram, and `score` where it has no label.

        Raises:
            FovealError: If a view or the split is unknown, or a tar is unbuilt, stale or damaged.
        """
        dataset = self.dataset(views, split, keep_copies=keep_copies)
        return (dataset.reader.sample(dataset.views, row) for row in dataset.rows.tolist())

    def dataset(
        self, views: Sequence[str], split: str | None = None, *, keep_copies: bool = False
    ) -> Dataset:
        """The photos of `samples` as a map-style data set, for `torch.utils.data.DataLoader`.

        It takes the same arguments. Where `samples` gives None, this gives NaN, which can be
        batched: one for `score`, and one for each rating in `votes`.
        """
        if isinstance(views, str):
            raise FovealError(f"Give a list of views, such as [{views!r}].")
        if split is not None:
            check_choice("split", split, SPLITS)
        reader = self.reader(views)
        return Dataset(reader, tuple(views), self.rows(reader, split, keep_copies))

    def rows(self, reader: Reader, split: str | None, keep_copies: bool) -> Rows:
        """A split's rows in `reader`. Copies of held-out photos leave "train", and are named."""
        splits = reader.labels.splits
        rows = np.flatnonzero([split in (None, each) for each in splits])
        held_out = np.flatnonzero(np.isin(splits, HELD_OUT))
        if split != "train" or keep_copies or not len(held_out):
            return rows
        if (key := digest([splits, reader.labels.groups, reader.digests])) not in self._twins:
            twins = training_twins(reader, self.signatures(), rows, held_out, self.folder)
            self._twins[key] = list(twins)
            if names := list(twins.values()):
                say(
                    f"Left {pluralize(len(names), 'photo')} out of train, as copies of validation "
                    f"or test photos: {summarize_names(names)}. To keep them, add --keep-copies "
                    "(keep_copies=True in Python)."
                )
        return rows[~np.isin(rows, self._twins[key])]


def open_shards(folder: str | os.PathLike[str] | Url) -> Store:
    """Open a store for reading.

    Args:
        folder: A folder that `pipeline build-shards` made, or the `s3://` URL of a copy of one.

    Raises:
        FovealError: If there is no store there, or a later version of Foveal wrote it.
    """
    location = locate(folder)
    files = open_files(location)
    if files.size(MANIFEST_NAME) is None:
        problem = f"has no {MANIFEST_NAME}" if files.exist() else "does not exist"
        raise FovealError(f"{location} {problem}. Give a folder that `pipeline build-shards` made.")
    manifest = _parse(files, MANIFEST_NAME, lambda content: Manifest.from_json(content, location))
    return Store(location, manifest, files)


def _parse(files: Files, name: str, parse: Callable[[bytes], Parsed]) -> Parsed:
    """Read and parse one of the store's JSON files, and name it in any error."""
    try:
        with files.open(name) as file:
            return parse(file.read())
    except (ValueError, TypeError, KeyError, AttributeError, FileNotFoundError) as error:
        path = files.path(name)
        raise FovealError(f"{path} is damaged or is not Foveal's: {error!r}.") from error
