"""Writes WebDataset tars byte for byte the same each time, and reads members back by offset."""

import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from foveal.runtime.errors import FovealError
from foveal.runtime.text import command
from foveal.shards.codec import Member, tar_key
from foveal.shards.receipts import Index

READ_CHUNK = 1 << 22


def _padding(size: int) -> int:
    return -size % tarfile.BLOCKSIZE


class TarWriter:
    """Unlike webdataset's, it notes where each member lands, and its checksum."""

    def __init__(self, file: BinaryIO, views: list[str]) -> None:
        self._file = file
        self.index = Index([], [], {view: [] for view in views})
        self.size = 0
        self.checksum = 0

    def add(self, photo_id: str, photo_digest: str, members: Mapping[str, Member]) -> None:
        """Write this tar's own views from among `members`."""
        self.index.ids.append(photo_id)
        self.index.digests.append(photo_digest)
        key = tar_key(photo_id)
        for view, places in self.index.members.items():
            extension, content = members[view]
            info = tarfile.TarInfo(f"{key}.{view}.{extension}")
            info.size = len(content)
            header = info.tobuf(tarfile.PAX_FORMAT)
            blocks = b"".join((header, content, bytes(_padding(len(content)))))
            places.append((self.size, len(header), len(content), crc32(blocks)))
            self._write(blocks)

    def finish(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))

    def _write(self, blocks: bytes) -> None:
        self._file.write(blocks)
        self.size += len(blocks)
        self.checksum = crc32(blocks, self.checksum)


class TarReader:
    """Holds no file open, so any number of them can be shared between threads."""

    def __init__(self, path: Path, index: Index) -> None:
        self.path = path
        self._places = {view: np.array(places, np.int64) for view, places in index.members.items()}

    def read(self, view: str, position: int) -> bytes:
        offset, header_size, size, checksum = self._places[view][position].tolist()
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                blocks = file.read(header_size + size + _padding(size))
        except FileNotFoundError:
            raise damaged(self.path, "is missing") from None
        if crc32(blocks) != checksum:
            raise damaged(self.path, "is damaged, or was rebuilt while it was being read")
        return blocks[header_size : header_size + size]


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(READ_CHUNK):
            checksum = crc32(chunk, checksum)
    return checksum


def damaged(path: Path, problem: str) -> FovealError:
    verify = command("pipeline", "verify", "--shards", path.parents[1])
    return FovealError(f"{path} {problem}. Run `{verify}`, then build again.")
