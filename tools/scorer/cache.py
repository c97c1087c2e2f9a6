"""A bounded, private cache on disk. Whatever goes wrong with it costs only time."""

import math
import os
from contextlib import suppress
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import warn
from foveal.shards.cache import cache_folder, free_space

SIZE_VARIABLE, DEFAULT_GB = "FOVEAL_FEATURES_GB", 2
FOLDERS = 1024  # Each keeps to its share of the bound, so that no step lists the whole cache.
BLOCK_BYTES, CHECKSUM_BYTES = 4096, 4


def size_limit() -> int:
    """The most bytes that the cache may take. Zero turns it off."""
    with suppress(ValueError):
        if 0 <= (size := float(os.environ.get(SIZE_VARIABLE) or DEFAULT_GB)) < math.inf:
            return int(size * 10**9)
    raise FovealError(f"{SIZE_VARIABLE} must be a number of gigabytes, or 0 for no cache.")


class Cache:
    """A file for each value, named by a hash. Beyond `limit` bytes, the least recently used go.

    It takes no locks: a file that is damaged or half written fails its checksum, and is a miss.
    """

    def __init__(self, limit: int) -> None:
        self._folder, self._share = cache_folder() / "photos", limit // FOLDERS
        self._has_warned = False
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)  # This also refuses another user's folder.

    @classmethod
    def open(cls) -> "Cache | None":
        try:
            return cls(limit) if (limit := size_limit()) else None
        except OSError as error:
            warn(f"going on without the cache in {cache_folder()} ({error.strerror}).")
            return None

    def get(self, key: bytes) -> bytes | None:
        with suppress(OSError):
            stored = (file := self._file(key)).read_bytes()
            if stored == _sealed(key, value := stored[CHECKSUM_BYTES:]):
                os.utime(file)
                return value
        return None

    def put(self, key: bytes, value: bytes) -> None:
        try:
            (file := self._file(key)).parent.mkdir(exist_ok=True)
            if len(value) < free_space():
                file.write_bytes(_sealed(key, value))
            self._evict(file.parent)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"could not add to the cache in {self._folder} ({error.strerror}).")

    def _file(self, key: bytes) -> Path:
        return self._folder / f"{int.from_bytes(key) % FOLDERS}/{key.hex()}"

    def _evict(self, folder: Path) -> None:
        used = BLOCK_BYTES  # By the folder itself.
        with suppress(FileNotFoundError):  # Another process is evicting here.
            for file in sorted(os.scandir(folder), key=lambda file: -file.stat().st_mtime_ns):
                used += BLOCK_BYTES * math.ceil(file.stat().st_size / BLOCK_BYTES)
                if used > self._share:
                    Path(file).unlink()


def _sealed(key: bytes, value: bytes) -> bytes:
    return crc32(value, crc32(key)).to_bytes(CHECKSUM_BYTES) + value
