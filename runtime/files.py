"""Atomic file writes, and a lock that gives a folder one writer at a time."""

import errno
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from foveal.runtime.errors import FovealError
from foveal.runtime.text import as_csv, command

PARTIAL_SUFFIX = ".foveal-partial"
SHARED_SUFFIX = f".shared{PARTIAL_SUFFIX}"
SHARED_SECONDS = 24 * 3600  # A shared partial file that is older was left by a killed command.
LOCK_NAME = ".lock"


@contextmanager
def atomic_write(path: Path, *, shared: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only once it is complete.

    A `shared` file is written without its folder's lock, so the lock's holder leaves it alone.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}{SHARED_SUFFIX if shared else PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise FovealError(
            f"No space left on the disk for {path}. What was finished is kept: "
            "free some space and run the same command again."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def start_flushing(file: BinaryIO, start: int) -> None:
    """Start flushing the file from offset `start`, so that the final fsync has little to do."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def write_if_changed(path: Path, content: bytes) -> None:
    """Write atomically, but leave an identical file and its modification time alone."""
    if not path.exists() or path.read_bytes() != content:
        with atomic_write(path) as file:
            file.write(content)


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    write_if_changed(path, as_csv(rows).encode())


def inside(folder: Path, name: str) -> Path:
    """`folder / name`, refusing a link that leads out of the folder, which may be untrusted."""
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise FovealError(f"{path} leads outside {folder}. Replace the link with a copy.")
    return path


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock a folder for writing. The system frees the lock when its process dies.

    On a file system without flock, the lock is the file itself, which can outlive a job.
    """
    from filelock import FileLock, Timeout  # Here, so that --help does not wait for it.

    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(inside(folder, LOCK_NAME), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        remove = command("rm", folder.absolute() / LOCK_NAME)
        raise FovealError(
            f"Another Foveal command is writing to {folder}. Wait for it, or stop it. "
            f"If none is running on any machine, remove its lock with `{remove}`."
        ) from None
    try:
        _remove_partial_files(folder)
        yield
    finally:
        _remove_partial_files(folder)
        if created and [entry.name for entry in folder.iterdir()] == [LOCK_NAME]:
            delete_lock_file(folder)
        lock.release()
        with suppress(OSError):  # A command that wrote nothing leaves nothing.
            for path in created:
                path.rmdir()


def delete_lock_file(folder: Path) -> None:
    """Call it last while holding the lock, so that the folder keeps no trace of it."""
    with suppress(PermissionError):  # Windows refuses, and deletes it on release.
        (folder / LOCK_NAME).unlink(missing_ok=True)


def _remove_partial_files(folder: Path) -> None:
    """Remove those of the writers that this folder's lock keeps out, and no others."""
    for parent, subfolders, names in os.walk(folder):
        if LOCK_NAME in names and Path(parent) != folder:  # Such as a run inside a store.
            subfolders.clear()
            continue
        for file in (Path(parent, name) for name in names if name.endswith(PARTIAL_SUFFIX)):
            with suppress(FileNotFoundError):
                is_shared = file.name.endswith(SHARED_SUFFIX)
                if not is_shared or time.time() - file.stat().st_mtime > SHARED_SECONDS:
                    file.unlink()
