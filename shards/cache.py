"""Keeps a copy of each tar that is read from object storage."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from zlib_ng.zlib_ng import crc32

from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME, atomic_write
from foveal.runtime.urls import Url
from foveal.shards.receipts import Index, Receipt
from foveal.shards.recipe import digest
from foveal.shards.tars import TarReader, damaged


def cache_folder() -> Path:
    return Path(os.environ.get("FOVEAL_CACHE") or user_cache_path("foveal")).expanduser().absolute()


class CachedTarReader(TarReader):
    """Fetches its tar when a read fails, as it does with no copy or with a damaged one.

    A copy is named after its receipt, so that of an earlier build is never opened.
    """

    def __init__(self, url: Url, receipt: Receipt, index: Index) -> None:
        stage, store = url.parent, url.parent.parent
        folder = cache_folder() / "shards" / digest(str(store)) / stage.name / url.name
        content = [receipt.recipe, receipt.photos, receipt.checksum, receipt.index_checksum]
        super().__init__(folder / f"{digest(content)}.tar", index)
        self._url, self._checksum = url, receipt.checksum

    def blocks(self, view: str, position: int) -> bytes:
        try:
            return self._cached_blocks(view, position)
        except OSError as error:
            raise FovealError(
                f"Cannot use the cache in {cache_folder()}: {error.strerror}. "
                "Set FOVEAL_CACHE to a folder that you can write to."
            ) from None

    def _cached_blocks(self, view: str, position: int) -> bytes:
        with suppress(FovealError):
            return super().blocks(view, position)
        # A lock of its own for each call, so that it keeps out threads as well as processes.
        with FileLock(self.path.with_name(LOCK_NAME)):
            with suppress(FovealError):
                return super().blocks(view, position)  # Another reader has just fetched it.
            self._fetch()
            return super().blocks(view, position)

    def _fetch(self) -> None:
        for leftover in self.path.parent.iterdir():  # Earlier copies, and killed downloads.
            if leftover.name != LOCK_NAME:
                leftover.unlink()
        checksum = 0
        with atomic_write(self.path) as file:
            for chunk in self._url.chunks():
                file.write(chunk)
                checksum = crc32(chunk, checksum)
            if checksum != self._checksum:
                raise damaged(self._url, "is damaged, or was replaced while it was being read")
