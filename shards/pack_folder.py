"""Looks after a pack's folder. Its `pack.json` names the only files that a pack may remove."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from foveal.runtime.errors import FovealError, check_format
from foveal.runtime.files import check_folder_is_ours, exclusive, names_in, whole_file
from foveal.runtime.urls import Location, Url
from foveal.shards.splits import SPLITS

FORMAT_VERSION = 1
RECORD_NAME = "pack.json"
LIKE_A_TAR = re.compile(rf"({'|'.join(SPLITS)})-.*\.tar")  # What a reader's `train-*.tar` finds.

Record = dict[str, Any]


def tar_name(split: str, number: int) -> str:
    return f"{split}-{number:05d}.tar"


@contextmanager
def replacing_pack(out: Location, record: Record, overwrite: bool) -> Iterator[list[str]]:
    """Yield the tars of `record` that are still to write, and mark it finished afterwards.

    Whenever this is killed, the folder's tars are all of one pack, and its record names them all.
    """
    _earlier_pack(out, record, overwrite)  # Before the lock, which would leave its file there.
    with nullcontext() if isinstance(out, Url) else exclusive(out):
        earlier, tars = _earlier_pack(out, record, overwrite)
        if earlier and (overwrite or not _are_same(earlier, record)):
            _save(out, earlier, finished=False)
            while tars:
                (out / tars.pop()).unlink()
        if missing := [name for name in record["tars"] if name not in tars]:
            _save(out, record, finished=False)
        yield missing
        _save(out, record, finished=True)


def _are_same(first: Record, second: Record) -> bool:
    return _encode(first, True) == _encode(second, True)


def _earlier_pack(out: Location, record: Record, overwrite: bool) -> tuple[Record, list[str]]:
    """Its record, and those of its tars that are there."""
    check_folder_is_ours(out, RECORD_NAME)
    names = names_in(out)
    if RECORD_NAME not in names:
        return {}, []
    earlier = _load(out)
    tars = sorted(filter(LIKE_A_TAR.fullmatch, names))
    if others := [name for name in tars if name not in earlier["tars"]]:
        raise FovealError(
            f"{out} holds {others[0]}, which is no part of the pack there. "
            "Move it, or give --out a new or empty folder."
        )
    if earlier["finished"] and not overwrite and not _are_same(earlier, record):
        raise FovealError(f"{out} holds another pack. Give another --out, or add --overwrite.")
    return earlier, tars


def _load(out: Location) -> Record:
    with suppress(ValueError, LookupError, TypeError):
        record = json.loads((out / RECORD_NAME).read_bytes())
        check_format(out, record["foveal_pack"], FORMAT_VERSION)
        if isinstance(record["tars"], dict) and "finished" in record:
            return record
    raise FovealError(
        f"{out} holds a {RECORD_NAME} that is not Foveal's. Give --out a new or empty folder."
    )


def _encode(record: Record, finished: bool) -> bytes:
    fields = {"foveal_pack": FORMAT_VERSION, **record, "finished": finished}
    return json.dumps(fields, indent=2).encode()


def _save(out: Location, record: Record, *, finished: bool) -> None:
    with whole_file(out / RECORD_NAME) as file:
        file.write(_encode(record, finished))
