"""Streams the files of a tar, and refuses one that is cut short or damaged.

`tarfile`, and so `webdataset`, takes a cut or a bad header for the end of the tar. It also spends
longer on a sample's headers than a GPU spends on its image.
"""

import gzip
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from tarfile import BLOCKSIZE

from foveal.runtime.errors import FovealError
from foveal.shards.containers.sample import TarMember
from foveal.shards.containers.streams import open_stream

GZIP_SUFFIXES = (".tar.gz", ".tgz")
MAX_MEMBER_BYTES = 1 << 30
MAX_PADDING_BLOCKS = 4096  # More zeros are the unwritten part of a download.
SKIP_BYTES = 1 << 20
ZEROS = bytes(BLOCKSIZE)
FILE_TYPES = {*tarfile.REGULAR_TYPES} - {tarfile.GNUTYPE_SPARSE}

Read = Callable[[int], bytes]


def read_members(path: str) -> Iterator[TarMember]:
    """Yield everything in a tar but its folders."""
    with open_stream(path) as file:
        stream = gzip.GzipFile(fileobj=file) if path.lower().endswith(GZIP_SUFFIXES) else file
        try:
            yield from _members(stream.read)
        except EOFError:
            raise FovealError(
                f"{path} is cut short. Download or write it again, or leave it out."
            ) from None
        except (ValueError, zlib.error, gzip.BadGzipFile):
            raise FovealError(
                f"{path} is damaged, or is not a tar. Download or write it again, or leave it out."
            ) from None


def _members(read: Read) -> Iterator[TarMember]:
    zero_blocks = 0
    extended: dict[bytes, bytes] = {}  # What earlier headers say of the next member.
    while header := read(BLOCKSIZE):
        if len(header) < BLOCKSIZE or zero_blocks > MAX_PADDING_BLOCKS:
            raise EOFError
        if header == ZEROS:
            zero_blocks += 1  # Read on, since `cat` joins tars with their padding.
            continue
        zero_blocks = 0
        name, kind, size = _parse_header(header)
        if kind == tarfile.XHDTYPE:
            extended |= _parse_pax(_content(read, size))
        elif kind == tarfile.GNUTYPE_LONGNAME:
            extended[b"path"] = _content(read, size).rstrip(b"\0")
        elif kind in (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK):
            _content(read, size)
        else:
            name, size = extended.get(b"path", name), int(extended.get(b"size", size))
            extended = {}
            if kind in FILE_TYPES and size <= MAX_MEMBER_BYTES:
                yield TarMember(os.fsdecode(name), _content(read, size))
            elif kind != tarfile.DIRTYPE:
                for start in range(0, size, SKIP_BYTES):
                    _content(read, min(SKIP_BYTES, size - start))
                problem = "over 1 GiB" if kind in FILE_TYPES else "a link or a special file"
                yield TarMember(os.fsdecode(name), b"", problem)
    if zero_blocks < 2 or extended:
        raise EOFError


def _parse_header(header: bytes) -> tuple[bytes, bytes, int]:
    """A member's name, type and size."""
    checksum = header[148:156]  # It counts as spaces in its own sum.
    if _number(checksum) != sum(header.translate(None, b"\0")) - sum(checksum) + 8 * ord(" "):
        raise ValueError
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name, header[156:157], _number(header[124:136])


def _number(field: bytes) -> int:
    """Octal digits or, after a first byte of 128, GNU's binary form."""
    return int.from_bytes(field[1:]) if field[0] == 128 else int(field.strip(b"\0 ") or b"0", 8)


def _parse_pax(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The names and values of records such as `13 path=a.jpg`, which start with their length."""
    start = 0
    while start < len(content):
        space = content.index(b" ", start)
        if (end := start + int(content[start:space])) <= space:
            raise ValueError
        name, _, value = content[space + 1 : end - 1].partition(b"=")
        yield name, value
        start = end


def _content(read: Read, size: int) -> bytes:
    """Read a member's content, and the padding after it."""
    if not 0 <= size <= MAX_MEMBER_BYTES:
        raise ValueError
    content, padding = read(size), -size % BLOCKSIZE
    if len(content) + len(read(padding)) < size + padding:
        raise EOFError
    return content
