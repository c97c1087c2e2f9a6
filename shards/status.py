"""What a store holds now, read from its receipts and labels alone."""

from collections import Counter
from dataclasses import dataclass
from itertools import compress

import numpy as np

from foveal.shards.labels import Skip
from foveal.shards.recipe import Parameters
from foveal.shards.shard import State
from foveal.shards.splits import SPLITS
from foveal.shards.store import Store


@dataclass(frozen=True)
class StageStatus:
    """One stage's shards by state, with the size and tallies of its fresh tars."""

    views: list[str]
    parameters: Parameters
    shards: dict[State, int]
    bytes: int
    tally: dict[str, int]


@dataclass(frozen=True)
class Status:
    """A store's counts of label rows, where read = stored + skipped + pending + beyond_limit."""

    dataset: str
    scale: str
    protocol: str
    read: int
    stored: int
    pending: int
    beyond_limit: int
    splits: dict[str, int]  # How many of the stored photos are in each.
    stages: dict[str, StageStatus]
    skipped: list[Skip]
    kept: list[Skip]  # Stored photos whose originals could not be read.
    copies: list[list[str]]  # The ids in each group of near copies.
    pairs: dict[str, int]  # How many lie in each split, and how many are left out. Empty if none.


def status_of(store: Store) -> Status:
    """What `pipeline status` reports."""
    manifest, labels = store.manifest, store.labels()
    planned = [(len(shard.plan.ids), shard.ingested()) for shard in store.shards]
    receipts = [receipt for _, receipt in planned if receipt]
    stored = {photo for shard in store.shards if shard.ingested() for photo in shard.stored_ids()}
    splits = Counter(compress(labels.splits, (photo in stored for photo in labels.ids)))
    places = np.where([photo in stored for photo in labels.ids], labels.splits, "")
    pairs = {split: int((places[labels.pairs.rows] == split).all(axis=1).sum()) for split in SPLITS}
    pairs["left out"] = len(labels.pairs) - sum(pairs.values())
    return Status(
        dataset=manifest.dataset,
        scale=str(manifest.scale),
        protocol=manifest.protocol,
        read=sum(count for count, _ in planned) + len(manifest.skipped) + manifest.beyond_limit,
        stored=sum(receipt.count for receipt in receipts),
        pending=sum(count for count, receipt in planned if not receipt),
        beyond_limit=manifest.beyond_limit,
        splits={split: splits[split] for split in SPLITS},
        stages={stage: _stage_status(store, stage) for stage in manifest.recipe.stages},
        skipped=manifest.skipped + [skip for receipt in receipts for skip in receipt.skipped],
        kept=[skip for receipt in receipts for skip in receipt.kept],
        copies=labels.copies(),
        pairs=pairs if labels.pairs else {},
    )


def _stage_status(store: Store, stage: str) -> StageStatus:
    states = dict.fromkeys(State, 0)
    size = 0
    tally: Counter[str] = Counter()
    for shard in store.shards:
        state = shard.state(stage)
        states[state] += 1
        if state == State.FRESH and (receipt := shard.receipt(stage)):
            size += receipt.size
            tally.update(receipt.tally)
    spec = store.manifest.recipe.stages[stage]
    by_name = dict(sorted(tally.items()))
    return StageStatus(list(spec.writes), spec.parameters, states, size, by_name)
