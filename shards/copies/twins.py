"""Finds the training photos whose copies are held out, for runs, samples and packs alike."""

from foveal.runtime.errors import FovealError
from foveal.shards.copies.search import find_copies
from foveal.shards.copies.signatures import Signatures
from foveal.shards.labels import Rows
from foveal.shards.reader import Reader

HELD_OUT = ("val", "test")


def training_twins(
    reader: Reader, signatures: Signatures, train: Rows, held_out: Rows, folder: object
) -> dict[int, str]:
    """Describe each row of `train` that has a copy in `held_out`. `folder` is for the error."""
    _, copies = find_copies(signatures[held_out], signatures[train])
    near = zip(train[copies >= 0].tolist(), held_out[copies[copies >= 0]].tolist(), strict=True)
    copy_of = dict(near) | in_same_group(reader, train, held_out)
    if len(copy_of) == len(train) > 0:
        raise FovealError(
            f"Every training photo in {folder} is a copy of a validation or test photo. Put all "
            "the copies of a photo in one split or, to use them anyway, add --keep-copies "
            "(keep_copies=True in Python)."
        )
    return {row: describe_copy(reader, row, copy_of[row]) for row in sorted(copy_of)}


def in_same_group(reader: Reader, rows: Rows, others: Rows) -> dict[int, int]:
    """For each of `rows` that has one, a row of `others` with the same group or digest."""
    copy_of: dict[int, int] = {}
    for keys in reader.labels.split_keys, reader.digests:
        by_key = {keys[other]: other for other in others.tolist()}
        copy_of |= {row: by_key[keys[row]] for row in rows.tolist() if keys[row] in by_key}
    return copy_of


def describe_copy(reader: Reader, row: int, copy: int | None, remark: str = "") -> str:
    """A photo's id, with that of its copy if it is known."""
    ids, digests = reader.labels.ids, reader.digests
    if copy is None:
        return ids[row]
    relation = "the same as" if digests[row] == digests[copy] else "a near copy of"
    return f"{ids[row]} ({relation} {ids[copy]}{remark})"
