"""Joins a store's parallel tars and its labels into rows that can be read in any order."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.runtime.storage import storage
from foveal.runtime.text import command
from foveal.shards.codec import Array, Member, decode
from foveal.shards.labels import Labels, Rows
from foveal.shards.recipe import CLASS, INGEST, PHOTO, Recipe
from foveal.shards.shard import Shard, State
from foveal.shards.tars import TarReader, damaged

SHARDS_PER_WINDOW = 16


class Reader:
    """Random access to a store's views, by row.

    Row `n` of `labels` and of `digests` belongs to the photo that `read(view, n)` returns.
    """

    def __init__(
        self, shards: list[Shard], recipe: Recipe, labels: Labels, views: Sequence[str]
    ) -> None:
        self._stages = {view: recipe.writer_of(view) for view in views}
        stages = list(dict.fromkeys(self._stages.values()))
        for shard in shards:
            _check_fresh(shard, stages)
        self._tars = {stage: [shard.reader(stage) for shard in shards] for stage in stages}

        ids: list[str] = []
        self.digests: list[str] = []
        self._starts = [0]
        for shard in shards:
            index = shard.index(INGEST)
            ids += index.ids
            self.digests += index.digests
            self._starts.append(len(ids))
        self._shard_of = np.repeat(np.arange(len(shards)), np.diff(self._starts))

        table_rows = {photo_id: row for row, photo_id in enumerate(labels.ids)}
        if not table_rows.keys() >= set(ids):
            advice = storage(shards[0].folder).rebuild_advice
            raise FovealError(f"{shards[0].folder} lacks some labels. To fix it, {advice}.")
        self.labels = labels.take([table_rows[photo_id] for photo_id in ids])

    def read(self, view: str, row: int) -> Array:
        """A view as an array. For `photo`, that is the bytes of the stored file."""
        tar, position = self._find(view, row)
        content = tar.read(view, position)
        return np.frombuffer(content, np.uint8) if view == PHOTO else decode(content)

    def sample(self, views: Sequence[str], row: int) -> dict[str, Any]:
        """A photo's labels and views."""
        return self.labels.row(row) | {view: self.read(view, row) for view in views}

    def member(self, view: str, row: int) -> Member:
        """A view as it is stored."""
        tar, position = self._find(view, row)
        return tar.member(view, position)

    def _find(self, view: str, row: int) -> tuple[TarReader, int]:
        shard = self._shard_of[row]
        return self._tars[self._stages[view]][shard], row - self._starts[shard]

    def shuffled(self, rows: Rows, rng: np.random.Generator) -> Rows:
        """Shuffle rows so that reads visit a few shards at a time, which keeps disk reads local."""
        window_of_shard = rng.permutation(len(self._starts) - 1) // SHARDS_PER_WINDOW
        rows = rng.permutation(rows)
        return rows[np.argsort(window_of_shard[self._shard_of[rows]], kind="stable")]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Samples by position, for a DataLoader. It holds no open file, so workers can pickle it."""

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


def _check_fresh(shard: Shard, stages: list[str]) -> None:
    """Refuse a shard in which any of these stages is not fresh, and say how to fix it."""
    unfinished = shard.unfinished(stages) if shard.ingested() else [INGEST]
    if not unfinished:
        return
    tar, state = shard.tar_path(unfinished[0]), shard.state(unfinished[0])
    # run-stage can neither read the original photos nor write to object storage.
    if not shard.ingested() or not storage(tar).local:
        raise FovealError(f"{tar} is {state}. To fix it, {storage(tar).rebuild_advice}.")
    for stage in unfinished:
        if shard.state(stage) == State.DAMAGED:
            raise damaged(shard.tar_path(stage), "is missing, cut short or altered")
    commands = (
        command("pipeline", "run-stage", s, "--shards", shard.folder, *_plugins(shard.recipe, s))
        for s in unfinished
    )
    problem = "is stale" if state == State.STALE else "has not been built"
    if any(_plugins(shard.recipe, stage) for stage in unfinished):
        problem += ", and building it imports code that you should first check"
    message = f"{tar} {problem}. Run: {' && '.join(commands)}"
    spec = shard.recipe.stages[unfinished[0]]
    if spec.is_edited() and (code := spec.supplied_code()):
        advice = code.how_to_accept(spec.code)
        message = f"The stage {unfinished[0]} was edited. {advice} Otherwise {message}"
    raise FovealError(message)


def _plugins(recipe: Recipe, stage: str) -> list[str]:
    """The options that supply the user's own stages that a rerun of `stage` may need."""
    views = (view for name in recipe.depending_on(stage) for view in recipe.stages[name].writes)
    paths = [each[CLASS] for each in recipe.parameters_for(views).values() if CLASS in each]
    return [word for path in paths for word in ("--plugin", path)]
