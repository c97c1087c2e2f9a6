"""Finds near copies by the cosine similarity of their signatures."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.labels import Rows
from foveal.shards.signatures import Signatures, as_vectors

Similarities = NDArray[np.float32]

# The similarity that makes a copy, by number of photos. In larger sets, chance matches are closer.
THRESHOLDS = {2_000: 0.70, 250_000: 0.80}
ALWAYS_A_COPY = 0.99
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


def group_copies(
    ids: Sequence[str],
    groups: Sequence[str | None],
    digests: Sequence[str],
    signatures: Signatures,
) -> list[str]:
    """Give each photo whose group is None that of its copies. A new group takes its lowest id.

    Existing groups never merge, so no photo changes its split. Two groups join only if their first
    photos are alike too, so a slow pan or a time-lapse does not become one group.
    """
    parents = list(range(len(ids)))
    names = {row: group for row, group in enumerate(groups) if group is not None}
    firsts: dict[str, int] = {}
    for row, group in names.items():
        parents[row] = firsts.setdefault(group, row)

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    new = np.array([row for row, group in enumerate(groups) if group is None], np.intp)
    for one, other, threshold in _links(new, digests, signatures):
        first, second = sorted((root(one), root(other)), key=lambda row: (row not in names, row))
        if first == second or second in names:
            continue
        if _similarities(signatures[[first]], signatures[[second]]).item() >= threshold:
            parents[second] = first
    for row in sorted(new.tolist(), key=ids.__getitem__):
        names.setdefault(root(row), ids[row])
    return [names[root(row)] for row in range(len(ids))]


def _links(
    new: Rows, digests: Sequence[str], signatures: Signatures
) -> Iterator[tuple[int, int, float]]:
    """Pairs of copies, the closest first, with how alike their groups' first photos must be."""
    firsts: dict[str, int] = {}
    for row, digest in enumerate(digests):
        if (first := firsts.setdefault(digest, row)) != row:
            yield first, row, -1
    for one, other, threshold in similar_pairs(signatures, new, np.arange(len(signatures))):
        yield one, other, 2 * threshold - 1


def similar_pairs(
    signatures: Signatures, queries: Rows, references: Rows
) -> Iterator[tuple[int, int, float]]:
    """The rows of pairs that may be copies, the closest first, with the threshold each passed."""
    candidates = []
    for block in _search(signatures, queries, references):
        matches = block.matches
        # A few links are enough to hold a large set of copies together.
        many = matches.sum(axis=1) > SMALLEST_CROWD
        matches[many] &= matches[many].cumsum(axis=1) <= SMALLEST_CROWD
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


def _similarities(first: Signatures, second: Signatures) -> Similarities:
    """The cosine similarity of every pair: (len(first), len(second))."""
    vectors = as_vectors(first), as_vectors(second)
    # A flat photo's vector is zero, and is like no other.
    rows, columns = (np.sqrt(np.einsum("ij,ij->i", v, v)).clip(min=1) for v in vectors)
    similarities = vectors[0] @ vectors[1].T
    similarities /= rows[:, None]
    similarities /= columns
    return similarities


def _likely_pairs(
    signatures: Signatures, queries: Rows, references: Rows
) -> Iterator[tuple[Rows, Rows]]:
    """Cross-polytope hashing: a photo's bucket is the random direction that it is closest to."""
    rng, size = np.random.default_rng(0), len(signatures)
    centre = as_vectors(signatures[:: size // 4096 + 1]).mean(axis=0).round()
    count = size // (2 * BUCKET_SIZE) + 1
    directions = 2 * rng.integers(2, size=(len(centre), HASH_TABLES * count)).astype(np.float32) - 1
    step = min(1024, BLOCK_PAIRS // directions.shape[1] + 1)

    def hash_rows(start: int) -> Rows:
        lengths = (as_vectors(signatures[start : start + step]) - centre) @ directions
        lengths = lengths.reshape(-1, HASH_TABLES, count)
        nearest = np.abs(lengths).argmax(axis=2, keepdims=True)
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
