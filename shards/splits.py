"""Assigns splits by a seeded hash of each photo's id or group, so adding photos moves no others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from hashlib import blake2b

import numpy as np

from foveal.shards.labels import Floats, Labels

SPLITS = ("train", "val", "test")
Proportions = tuple[float, float, float]
PHOTONET_PROPORTIONS = (14_000, 1_000, 1_663)


def unit_hashes(ids: Iterable[str], seed: int | str) -> Floats:
    """A number in [0, 1) for each id, the same on every machine."""
    digests = b"".join(
        blake2b(f"{seed}:{photo_id}".encode(errors="surrogatepass"), digest_size=8).digest()
        for photo_id in ids
    )
    return (np.frombuffer(digests, ">u8") >> 11) / 2.0**53


def hash_splits(ids: Iterable[str], proportions: Proportions, seed: int = 0) -> list[str]:
    """Each id's split, drawn with the given proportions of train, val and test."""
    edges = np.cumsum(proportions) / sum(proportions)
    return [SPLITS[index] for index in np.searchsorted(edges, unit_hashes(ids, seed), side="right")]


def with_groups(labels: Labels, groups: Sequence[str | None], proportions: Proportions) -> Labels:
    """Record each photo's group, and redraw splits by group so that copies share one.

    So do photos that pairs link. A proportion of 0 marks a split that the data set fixes, and its
    photos never move.
    """
    drawn = {split for split, odds in zip(SPLITS, proportions, strict=True) if odds}
    splits, drawn_by = list(labels.splits), labels.split_keys
    labels = replace(labels, groups=groups)
    keys = {
        row: key
        for row, key in enumerate(labels.draw_keys)
        if splits[row] in drawn and (labels.pairs or (groups[row] and key != drawn_by[row]))
    }
    redrawn = hash_splits(keys.values(), proportions) if keys else []
    for row, split in zip(keys, redrawn, strict=True):
        splits[row] = split
    return replace(labels, splits=splits)
