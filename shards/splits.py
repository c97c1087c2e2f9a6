"""Splits by a seeded hash of the id, so that adding photos moves none."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from foveal.shards.labels import Floats

SPLITS = ("train", "val", "test")
Proportions = tuple[float, float, float]
PHOTONET_PROPORTIONS: Proportions = (14_000, 1_000, 1_663)


def unit_hashes(ids: Iterable[str], seed: int | str) -> Floats:
    """A number in [0, 1) for each id, the same on every machine."""
    digests = b"".join(
        blake2b(f"{seed}:{photo_id}".encode(errors="surrogatepass"), digest_size=8).digest()
        for photo_id in ids
    )
    return (np.frombuffer(digests, ">u8") >> 11) / 2.0**53


def hash_splits(ids: Iterable[str], proportions: Proportions, seed: int = 0) -> list[str]:
    """Each id's split, drawn with the given odds of train, val and test."""
    edges = np.cumsum(proportions) / sum(proportions)
    return [SPLITS[index] for index in np.searchsorted(edges, unit_hashes(ids, seed), side="right")]
