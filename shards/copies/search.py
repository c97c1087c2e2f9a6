"""Finds near copies, mirrored or not, by the cosine similarity of their signatures."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.copies.signatures import Signatures, as_vectors, mirror_parts
from foveal.shards.labels import Rows

Similarities = NDArray[np.float32]

# The similarity that makes a copy, by number of photos. In larger sets, chance matches are closer.
THRESHOLDS = {2_000: 0.70, 250_000: 0.80}
ALWAYS_A_COPY = 0.99
# A mirrored pair's distance from 1 counts this many times, or chance matches would double.
MIRROR_PENALTY = 1.5
# Frames of a burst differ a little everywhere, and photos on one backdrop a lot in one place.
BURST_SIMILARITY, BURST_SPREAD = 0.9, 0.1
# A photo that resembles this many others is in a crowd, as studio portraits are.
SMALLEST_CROWD, LARGEST_CROWD = 8, 32
MOST_EXACT_PAIRS = 400_000_000
HASH_TABLES = 10
AHEAD = 16  # Blocks that threads may finish before they are used.
BUCKET_SIZE, LARGEST_BUCKET = 300, 2048
BLOCK_PAIRS = 1 << 22


class Block(NamedTuple):
    """Some queries, compared with some references."""

    queries: Rows
    references: Rows
    similarities: Similarities  # (queries, references)
    thresholds: Similarities  # For each pair.

    @property
    def matches(self) -> NDArray[np.bool_]:
        return self.similarities > self.thresholds


def find_copies(queries: Signatures, references: Signatures) -> tuple[Rows, Rows]:
    """For each query, the row of a copy among the references, and the reverse. -1 means none."""
    signatures, count = np.concatenate([queries, references]), len(queries)
    copies = np.full(len(signatures), -1)
    for block in _search(signatures, *np.split(np.arange(len(signatures)), [count])):
        matched = block.similarities * block.matches
        rows, columns = matched.any(axis=1), matched.any(axis=0)
        copies[block.queries[rows]] = block.references[matched[rows].argmax(axis=1)] - count
        copies[block.references[columns]] = block.queries[matched[:, columns].argmax(axis=0)]
    return copies[:count], copies[count:]


def similar_pairs(signatures: Signatures, queries: Rows) -> Iterator[tuple[int, int, float]]:
    """The rows of pairs that may be copies, the closest first, with the threshold each passed."""
    candidates = []
    for block in _search(signatures, queries, np.arange(len(signatures))):
        matches = block.matches
        # A few links are enough to hold a large set of copies together, with the closest one.
        many = matches.sum(axis=1) > SMALLEST_CROWD
        matches[many] &= matches[many].cumsum(axis=1) <= SMALLEST_CROWD
        matches[many, (block.similarities * block.matches)[many].argmax(axis=1)] = True
        rows, columns = matches.nonzero()
        pairs = np.stack([block.queries[rows], block.references[columns]], axis=1)
        candidates.append(
            (pairs, block.similarities[rows, columns], block.thresholds[rows, columns])
        )
    if candidates:
        pairs, similarities, threshold = map(np.concatenate, zip(*candidates, strict=True))
        distinct = np.unique(pairs @ [len(signatures), 1], return_index=True)[1]
        order = distinct[np.argsort(-similarities[distinct], kind="stable")]
        for part in np.array_split(order, len(order) // 2**16 + 1):
            yield from zip(*pairs[part].T.tolist(), threshold[part].tolist(), strict=True)


def threshold_among(photos: int) -> float:
    """The similarity that makes a copy in a set of this size, outside any crowd."""
    return float(np.interp(np.log(photos), np.log(list(THRESHOLDS)), list(THRESHOLDS.values())))


def _search(signatures: Signatures, queries: Rows, references: Rows) -> Iterator[Block]:
    """Compare queries with references in blocks, and yield those that may hold copies."""
    if not len(queries) or not len(references):
        return
    threshold = threshold_among(len(signatures))
    pairs: Iterable[tuple[Rows, Rows]] = _likely_pairs(signatures, queries, references)
    if (size := len(queries) * len(references)) <= MOST_EXACT_PAIRS:
        parts = np.array_split(queries, min(size // BLOCK_PAIRS, len(queries) // 256) + 1)
        pairs = ((part, references) for part in parts)
    # BLAS's own threads stall on such small blocks, if the machine is busy.
    with threadpool_limits(1, "blas"):
        blocks = map_ahead(partial(_compare, signatures, threshold), pairs, core_count(), AHEAD)
        yield from (block for block in blocks if len(block.queries))


def _compare(signatures: Signatures, threshold: float, pair: tuple[Rows, Rows]) -> Block:
    """Compare two sets of rows, and keep the queries that may have a copy.

    In a crowd of similar photos, a copy must stand out: above 0.96, if the crowd is at 0.8.
    """
    rows, columns = pair
    similarities = _similarities(signatures[rows], signatures[columns])
    _, own_rows, own_columns = np.intersect1d(rows, columns, True, return_indices=True)
    similarities[own_rows, own_columns] = 0
    close = similarities.max(axis=1) > threshold
    rows, similarities = rows[close], similarities[close]
    crowd = min(LARGEST_CROWD, max(SMALLEST_CROWD, len(columns) // 2))
    crowd_similarity = np.zeros(len(rows), np.float32)
    if len(columns) >= crowd:
        crowd_similarity = np.partition(similarities, -crowd, axis=1)[:, -crowd]
    by_row = (1 - (1 - crowd_similarity.clip(min=0)) ** 2).clip(threshold, ALWAYS_A_COPY)
    thresholds = by_row[:, None].repeat(len(columns), axis=1)
    maybe_burst = ((similarities > BURST_SIMILARITY) & (similarities <= thresholds)).any(axis=1)
    if maybe_burst.any():
        spreads = _spreads(signatures[rows[maybe_burst]], signatures[columns])
        thresholds[maybe_burst] = np.where(
            spreads > BURST_SPREAD, BURST_SIMILARITY, thresholds[maybe_burst]
        )
    return Block(rows, columns, similarities, thresholds)


def _spreads(first: Signatures, second: Signatures) -> Similarities:
    """For each pair, about what share of the signature holds their difference d: (Σd²)² / nΣd⁴."""
    a, b = (
        v / np.linalg.norm(v, axis=1, keepdims=True).clip(min=1)
        for v in map(as_vectors, (first, second))
    )
    a2, b2 = a * a, b * b
    fourths = (a2 * a2).sum(axis=1)[:, None] + (b2 * b2).sum(axis=1)
    fourths += 6 * a2 @ b2.T - 4 * (a2 * a) @ b.T - 4 * a @ (b2 * b).T
    return (2 - 2 * a @ b.T) ** 2 / (a.shape[1] * fourths.clip(min=1e-9))


def similarity(first: Signatures, second: Signatures) -> float:
    """The similarity of two photos, as the search measures it."""
    return float(_similarities(first[None], second[None]).item())


def _similarities(first: Signatures, second: Signatures) -> Similarities:
    """The cosine of every pair, as it is or with one mirrored: (len(first), len(second))."""
    parts = mirror_parts(first), mirror_parts(second)
    # A flat photo's vector is zero, and is like no other.
    rows, columns = (
        np.sqrt(sum(np.einsum("ij,ij->i", v, v) for v in each)).clip(min=1) for each in parts
    )
    even, odd = (one @ other.T for one, other in zip(*parts, strict=True))
    mirrored, lengths = even - odd, np.outer(rows, columns)
    mirrored -= lengths
    mirrored *= MIRROR_PENALTY
    mirrored += lengths
    even += odd
    np.maximum(even, mirrored, out=even)
    even /= lengths
    return even


def _likely_pairs(
    signatures: Signatures, queries: Rows, references: Rows
) -> Iterator[tuple[Rows, Rows]]:
    """Cross-polytope hashing: a photo's bucket is the random direction that it is closest to.

    A direction shares its bucket with its mirror image.
    """
    rng, size = np.random.default_rng(0), len(signatures)
    sample = mirror_parts(signatures[:: size // 4096 + 1])
    centre, count = sample[0].mean(axis=0).round(), size // (2 * BUCKET_SIZE) + 1
    shapes = ((part.shape[1], HASH_TABLES * count) for part in sample)
    directions = [2 * rng.integers(2, size=shape).astype(np.float32) - 1 for shape in shapes]
    step = min(1024, BLOCK_PAIRS // (HASH_TABLES * count) + 1)

    def hash_rows(start: int) -> Rows:
        even, odd = mirror_parts(signatures[start : start + step])
        lengths = ((even - centre) @ directions[0]).reshape(-1, HASH_TABLES, count)
        totals = np.abs(odd @ directions[1]).reshape(lengths.shape) + np.abs(lengths)
        nearest = totals.argmax(axis=2, keepdims=True)
        return (2 * nearest + (np.take_along_axis(lengths, nearest, 2) > 0))[..., 0]

    buckets = np.concatenate(list(map_ahead(hash_rows, range(0, size, step), core_count(), AHEAD)))
    is_query, is_reference = (np.isin(np.arange(size), rows) for rows in (queries, references))
    for table in buckets.T:
        order = rng.permutation(size)
        order = order[np.argsort(table[order], kind="stable")]
        for bucket in np.split(order, np.flatnonzero(np.diff(table[order])) + 1):
            # An overfull bucket is searched in random parts, which bounds the time.
            for rows in map(np.sort, np.array_split(bucket, len(bucket) // LARGEST_BUCKET + 1)):
                if is_query[rows].any() and is_reference[rows].any():
                    yield rows[is_query[rows]], rows[is_reference[rows]]
