"""A receipt records how one tar was built, and its size and checksums.

It is two lines of JSON. The first is enough to tell whether the tar is fresh, so that checking a
large store never parses the second, which says where each member lies.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

from foveal.runtime.files import atomic_write
from foveal.shards.labels import Skip

RECEIPT_SUFFIX = ".receipt"


@dataclass(frozen=True)
class Receipt:
    """The first line of a receipt file."""

    recipe: str  # A digest of the parameters of this stage and of those that feed it.
    photos: str  # A digest of the ids and pixels of the shard's photos.
    count: int
    size: int
    checksum: int
    index_checksum: int
    tally: dict[str, int] = field(default_factory=dict)
    weights: str | None = None  # The SHA-256 of the pretrained weights that the stage used.
    # The rest is for ingest alone.
    sources: str = ""  # The plan's digest of the files that it read.
    skipped: list[Skip] = field(default_factory=list)
    kept: list[Skip] = field(default_factory=list)  # Stored earlier, and now without an original.
    signatures_checksum: int | None = None
    large: int = 0  # How many photos can depend on `ingest.decode`. Version 1 did not count them.


@dataclass(frozen=True)
class Index:
    """The second line of a receipt file: the tar's photos, and where their members are."""

    ids: list[str]
    digests: list[str]  # Of each photo's pixels.
    # For each view and photo: offset, header size, content size, and the CRC-32 of all its blocks.
    members: dict[str, list[tuple[int, int, int, int]]]

    def to_json(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()


def write_receipt(path: Path, receipt: Receipt, index_line: bytes) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(receipt, default=vars).encode() + b"\n" + index_line)


def read_receipt(file: BinaryIO) -> Receipt | None:
    """Parse a receipt file's first line. None if it is unreadable."""
    try:
        fields = json.loads(file.readline())
        skips = {key: [Skip(**skip) for skip in fields.get(key, ())] for key in ("skipped", "kept")}
        return Receipt(**fields | skips)
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def read_index(file: BinaryIO, receipt: Receipt) -> Index | None:
    """Parse a receipt file's second line. None if it does not match the checksum in `receipt`."""
    line = file.read().partition(b"\n")[2]
    return Index(**json.loads(line)) if crc32(line) == receipt.index_checksum else None
