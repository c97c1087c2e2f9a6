"""Keeps copies of the training photos out of every validation and test figure."""

from collections.abc import Collection, Mapping

import numpy as np

from foveal.shards.copies.search import find_copies
from foveal.shards.copies.signatures import FLAT_SIGNATURE, from_bytes
from foveal.shards.copies.twins import HELD_OUT, describe_copy, in_same_group, training_twins
from foveal.shards.labels import Rows
from foveal.train.data.run_data import RunData

Leaks = dict[int, str]  # For each row, a description that names the photo and its copy.


def copies_of_held_out(data: RunData) -> Leaks:
    """The training photos that are copies of validation or test photos."""
    train, held_out = data.rows(["train"]), data.rows(HELD_OUT)
    return training_twins(data.reader, data.signatures, train, held_out, data.store.folder)


def copies_of_trained(
    data: RunData, rows: Rows, trained_on: Mapping[str, bytes], cleared: Collection[str] = ()
) -> Leaks:
    """The photos among `rows` that are copies of a model's training photos.

    `trained_on` maps digests to signatures. Photos whose digests are in `cleared` are known to have
    no near copy there.
    """
    digests, known, cleared = data.reader.digests, list(trained_on), set(cleared)
    copy_of = {row: digests[row] for row in rows.tolist() if digests[row] in trained_on}
    unknown = [row for row in rows.tolist() if row not in copy_of and digests[row] not in cleared]
    if unknown and any(signature != FLAT_SIGNATURE for signature in trained_on.values()):
        copies, _ = find_copies(data.signatures[unknown], from_bytes(b"".join(trained_on.values())))
        copy_of |= {row: known[n] for row, n in zip(unknown, copies, strict=True) if n >= 0}
    training_rows = {digests[row]: row for row in data.rows(["train"])}
    return {
        row: describe_copy(data.reader, row, training_rows.get(copy_of[row]))
        for row in sorted(copy_of)
    }


def with_known_signatures(data: RunData, trained_on: dict[str, bytes]) -> dict[str, bytes]:
    """Fill in signatures from the store, since a version 1 checkpoint has none."""
    rows = enumerate(data.reader.digests)
    return trained_on | {d: bytes(data.signatures[row]) for row, d in rows if d in trained_on}


def copies_of_validation(data: RunData, rows: Rows) -> Leaks:
    """The test photos among `rows` that are copies of validation photos."""
    copy_of = in_same_group(
        data.reader, np.intersect1d(rows, data.rows(["test"])), data.rows(["val"])
    )
    return {
        row: describe_copy(data.reader, row, copy, ", which validates")
        for row, copy in copy_of.items()
    }
