"""A local cache of the tars that are read from object storage."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from rich.filesize import decimal
from zlib_ng.zlib_ng import crc32

from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME, atomic_write
from foveal.runtime.storage import Url
from foveal.runtime.terminal import say
from foveal.shards.receipts import Index, Receipt
from foveal.shards.recipe import digest
from foveal.shards.tars import TarReader, damaged

# The cache leaves this much of its disk free, or a twentieth of a small disk.
RESERVED_BYTES = 2 * 10**9


def cache_folder() -> Path:
    return Path(os.environ.get("FOVEAL_CACHE") or user_cache_path("foveal")).expanduser().absolute()


@contextmanager
def _cache_errors() -> Iterator[None]:
    """Turn an OSError into advice on moving the cache."""
    try:
        yield
    except OSError as error:
        raise FovealError(
            f"Cannot use the cache in {cache_folder()}: {error.strerror}. "
            "Set FOVEAL_CACHE to a folder that you can write to."
        ) from None


@_cache_errors()
def announce_downloads(stage: Url, size: int) -> None:
    """Say how much the cache grows if all of a stage's tars, of `size` bytes, are read."""
    growth = size - sum(copy.stat().st_size for copy in _stage_folder(stage).glob("*/*.tar"))
    if growth > 0:
        say(
            f"Reading {stage} adds up to {decimal(growth)} to the cache in {cache_folder()}, "
            f"which has room for {decimal(free_space())}. Set FOVEAL_CACHE to use another folder."
        )


def _stage_folder(stage: Url) -> Path:
    return cache_folder() / "shards" / digest(str(stage.parent)) / stage.name


def free_space() -> int:
    """The bytes that the cache may still take of its disk."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    disk = shutil.disk_usage(cache_folder())
    return max(0, disk.free - min(RESERVED_BYTES, disk.total // 20))


class CachedTarReader(TarReader):
    """Reads a cached copy of a tar, and downloads it if the copy is missing or damaged.

    A copy is named after its receipt, so a copy from an earlier build is never opened.
    """

    def __init__(self, url: Url, receipt: Receipt, index: Index) -> None:
        folder = _stage_folder(url.parent) / url.name
        content = [receipt.recipe, receipt.photos, receipt.checksum, receipt.index_checksum]
        super().__init__(folder / f"{digest(content)}.tar", index)
        self._url, self._checksum, self._size = url, receipt.checksum, receipt.size

    @_cache_errors()
    def blocks(self, view: str, position: int) -> bytes:
        with suppress(FovealError):
            return super().blocks(view, position)
        # Each call makes its own lock, which then excludes threads as well as processes.
        with FileLock(self.path.with_name(LOCK_NAME)):
            with suppress(FovealError):
                return super().blocks(view, position)  # Another reader has just fetched it.
            self._download()
            return super().blocks(view, position)

    def _download(self) -> None:
        for leftover in self.path.parent.iterdir():  # Earlier copies, and killed downloads.
            if leftover.name != LOCK_NAME:
                leftover.unlink()
        if self._size > free_space():
            raise FovealError(
                f"Fetching {self._url} ({decimal(self._size)}) would leave too little space on the "
                f"disk of the cache, {cache_folder()}. Free some space, or set FOVEAL_CACHE to a "
                "folder on a larger disk."
            )
        checksum = 0
        with atomic_write(self.path) as file:
            for chunk in self._url.chunks():
                file.write(chunk)
                checksum = crc32(chunk, checksum)
            if checksum != self._checksum:
                raise damaged(self._url, "is damaged, or was replaced while it was being read")
