"""Resumes or replaces a pack in its folder. Only files that `pack.json` lists are removed."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from foveal.runtime.errors import FovealError, check_format
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.storage import Location, storage
from foveal.shards.splits import SPLITS

FORMAT_VERSION = 2
RECORD_NAME = "pack.json"
STAGING_NAME = ".next"
TAR_PATTERN = re.compile(rf"({'|'.join(SPLITS)})-.*\.tar")  # What a reader's `train-*.tar` finds.

PackRecord = dict[str, Any]


def tar_name(split: str, number: int) -> str:
    return f"{split}-{number:05d}.tar"


@contextmanager
def replacing_pack(out: Location, record: PackRecord, overwrite: bool) -> Iterator[list[Location]]:
    """Yield where to write the tars that `record` still lacks, and finish the pack afterwards.

    An earlier pack stays until the new one is complete, in a hidden folder. Whenever this is
    killed, the tars in `out` are all of one pack, and its record names them all.
    """
    _earlier_pack(out, record, overwrite)  # Before the lock, which would leave its file there.
    with storage(out).lock():
        earlier, tars = _earlier_pack(out, record, overwrite)
        staging = storage(out).child(STAGING_NAME)
        staged = _staged_tars(staging, record)
        if tars and (overwrite or not _same_pack(earlier, record)):
            try:
                _save(staging, record, finished=False)
                yield [staging / name for name in record["tars"] if name not in staged]
            except Exception:  # After Ctrl-C or a kill, the same command resumes from here.
                with suppress(FovealError):
                    _remove_staging(staging)
                raise
            _save(out, earlier, finished=False)
            for name in tars:
                (out / name).unlink()
            _save(out, record, finished=False)
            _move(record["tars"], staging, out)
        else:
            if missing := [name for name in record["tars"] if name not in tars]:
                _save(out, record, finished=False)
            _move([name for name in missing if name in staged], staging, out)
            yield [out / name for name in missing if name not in staged]
        _save(out, record, finished=True)
        _remove_staging(staging)


def _tars_in(folder: Location) -> list[str]:
    return sorted(filter(TAR_PATTERN.fullmatch, storage(folder).names()))


def _staged_tars(staging: Location, record: PackRecord) -> list[str]:
    """The tars that an interrupted command staged for this pack. Another pack's are removed."""
    if RECORD_NAME in storage(staging).names() and _same_pack(_load(staging), record):
        return _tars_in(staging)
    _remove_staging(staging)
    return []


def _remove_staging(staging: Location) -> None:
    if RECORD_NAME in storage(staging).names():
        for name in *_tars_in(staging), RECORD_NAME:
            (staging / name).unlink()
    storage(staging).remove_if_empty()


def _move(names: Iterable[str], source: Any, target: Location) -> None:
    """Move files between two paths, or between two URLs."""
    for name in names:
        (source / name).replace(target / name)


def _same_pack(first: PackRecord, second: PackRecord) -> bool:
    return _encode(first, True) == _encode(second, True)


def _earlier_pack(
    out: Location, record: PackRecord, overwrite: bool
) -> tuple[PackRecord, list[str]]:
    """The record and tars of the pack in `out`. Refuse a folder that may not be written to."""
    check_output_folder(out, RECORD_NAME)
    if RECORD_NAME not in storage(out).names():
        return {}, []
    earlier = _load(out)
    tars = _tars_in(out)
    if others := [name for name in tars if name not in earlier["tars"]]:
        raise FovealError(
            f"{out} holds {others[0]}, which is no part of the pack there. "
            "Move it, or give --out a new or empty folder."
        )
    if earlier["finished"] and not overwrite and not _same_pack(earlier, record):
        version = earlier["foveal_pack"]
        kind = "another pack" if version == FORMAT_VERSION else f"a pack of version {version}"
        raise FovealError(f"{out} holds {kind}. Give another --out, or add --overwrite.")
    return earlier, tars


def _load(out: Location) -> PackRecord:
    with suppress(ValueError, LookupError, TypeError):
        record = json.loads((out / RECORD_NAME).read_bytes())
        check_format(out, record["foveal_pack"], FORMAT_VERSION)
        if isinstance(record["tars"], dict) and "finished" in record:
            return record
    raise FovealError(
        f"{out} holds a {RECORD_NAME} that is not Foveal's. Give --out a new or empty folder."
    )


def _encode(record: PackRecord, finished: bool) -> bytes:
    fields = {"foveal_pack": FORMAT_VERSION, **record, "finished": finished}
    return json.dumps(fields, indent=2).encode()


def _save(out: Location, record: PackRecord, *, finished: bool) -> None:
    with storage(out / RECORD_NAME).write() as file:
        file.write(_encode(record, finished))
