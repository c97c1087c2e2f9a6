"""A folder of shards, with its manifest and its table of labels."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.files import inside, write_if_changed
from foveal.shards.labels import Labels
from foveal.shards.manifest import Manifest
from foveal.shards.reader import Reader
from foveal.shards.shard import Shard
from foveal.shards.splits import SPLITS

MANIFEST_NAME = "manifest.json"
LABELS_NAME = "labels.json"

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Store:
    folder: Path
    manifest: Manifest

    @cached_property
    def every_shard(self) -> list[Shard]:
        plans = enumerate(self.manifest.plan)
        return [Shard(self.folder, number, plan, self.manifest.recipe) for number, plan in plans]

    @property
    def shards(self) -> list[Shard]:
        """Less those whose photos have all been removed, which only hold their numbers."""
        return [shard for shard in self.every_shard if shard.plan.ids]

    def save(self, labels: Labels | None = None) -> None:
        write_if_changed(inside(self.folder, MANIFEST_NAME), self.manifest.to_json())
        if labels is not None:
            write_if_changed(inside(self.folder, LABELS_NAME), labels.to_json())

    def labels(self) -> Labels:
        """Of every planned photo, including any that ingest went on to skip."""
        return _parse(self.folder, LABELS_NAME, Labels.from_json)

    def reader(self, views: Sequence[str]) -> Reader:
        """Random access to these views, which must be fresh in every shard."""
        return Reader(self.shards, self.manifest.recipe, self.labels(), views)

    def samples(self, views: Sequence[str], split: str | None = None) -> Iterator[dict[str, Any]]:
        """Each photo's `id`, `split`, `votes`, `score` and views, in the store's order.

        `votes` is None where the source has no histogram, and `score` where it has no label.
        """
        if split is not None:
            check_choice("split", split, SPLITS)
        reader = self.reader(views)
        labels = reader.labels
        return (
            {
                "id": labels.ids[row],
                "split": labels.splits[row],
                "votes": labels.votes[row].copy() if labels.votes[row].any() else None,
                "score": None if np.isnan(labels.scores[row]) else float(labels.scores[row]),
                **{view: reader.read(view, row) for view in views},
            }
            for row in range(len(labels))
            if split in (None, labels.splits[row])
        )


def open_shards(folder: str | os.PathLike[str]) -> Store:
    """Open a folder that `pipeline build-shards` made."""
    folder = Path(folder)
    if not (folder / MANIFEST_NAME).is_file():
        problem = f"has no {MANIFEST_NAME}" if folder.exists() else "does not exist"
        raise FovealError(f"{folder} {problem}. Give a folder that `pipeline build-shards` made.")
    manifest = _parse(folder, MANIFEST_NAME, lambda content: Manifest.from_json(content, folder))
    return Store(folder, manifest)


def _parse(folder: Path, name: str, parse: Callable[[bytes], Parsed]) -> Parsed:
    path = inside(folder, name)
    try:
        return parse(path.read_bytes())
    except (ValueError, TypeError, KeyError, AttributeError, FileNotFoundError) as error:
        raise FovealError(f"{path} is damaged or is not Foveal's: {error!r}.") from error
