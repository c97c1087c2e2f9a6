"""Turns the arguments of `foveal score` into sources: photo files, tars and Parquet files."""

import codecs
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from braceexpand import braceexpand

from foveal.pipeline.photos.expand import expand
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import locate
from foveal.shards.containers import is_container, is_parquet
from foveal.shards.containers.streams import WEB_URL
from foveal.tools.score.folders import data_set_in

STDIN = "-"
BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
RANGE = re.compile(r"\{(-?\d{1,30})\.\.(-?\d{1,30})")
MAX_PATTERN_NAMES = 10**6
READ_BYTES = 1 << 16


@dataclass(slots=True)
class InputFile:
    """A photo file, or a container of samples."""

    path: str  # As the rows give it.
    is_container: bool
    image_column: str | None = None  # Of a Parquet file, if the user named one.
    number: int = 0  # In the journal.
    done: int = 0  # How many of its samples have rows.


class Inputs:
    """The sources that the arguments name, in order. They are listed anew for each pass."""

    def __init__(
        self,
        arguments: Sequence[str | Path],
        image_column: str | None = None,
        listed: BinaryIO | None = None,
    ) -> None:
        self._image_column = image_column
        self._arguments, self._listed = list(map(str, arguments)), listed
        self.data_sets: dict[str, list[str]] = {}  # The files of each folder that holds one.
        self.has_containers = False
        found = sum(map(self._inspect, self._names()))  # Not `any`: each name is inspected.
        if not found:
            first = next(self._names(), "on standard input")
            raise FovealError(f"There is no file or folder {first}.")
        self.is_data_set = self.has_containers or listed is not None

    def sources(self, *, report: bool = False) -> Iterator[InputFile]:
        """With `report`, the files in folders of photos that are left out are counted on stderr."""
        for item in expand(self._with_data_sets(), report=report):
            # Only names that stayed text can be containers: a folder's photos come as paths.
            if isinstance(item, str) and is_container(item):
                yield InputFile(item, True, self._image_column if is_parquet(item) else None)
            else:
                yield InputFile(str(item), False)

    def _inspect(self, name: str) -> bool:
        """Note any containers that a name stands for, and return whether it may exist."""
        is_url = "://" in name
        exists = is_url or os.path.exists(name)  # noqa: PTH110 - it never raises
        is_folder = not is_container(name) if is_url else exists and Path(name).is_dir()
        if is_folder:
            if files := data_set_in(locate(name) if is_url else Path(name)):
                self.data_sets[name], self.has_containers = files, True
        elif is_container(name):
            if not exists:
                raise FovealError(f"There is no file {name}. Fetch it, or leave it out.")
            self.has_containers = True
        return exists

    def _with_data_sets(self) -> Iterator[str]:
        for name in self._names():
            yield from self.data_sets.get(name, [name])

    def _names(self) -> Iterator[str]:
        for argument in self._arguments:
            typed = _lines(self._listed) if self._listed and argument == STDIN else [argument]
            for pattern in typed:
                yield from map(_checked, _expand_braces(pattern))


@contextmanager
def open_inputs(arguments: Sequence[str | Path], image_column: str | None) -> Iterator[Inputs]:
    """Check the arguments. A list on stdin goes to a temporary file, to be read again."""
    if STDIN not in arguments:
        yield Inputs(arguments, image_column)
        return
    with tempfile.TemporaryFile() as listed:
        shutil.copyfileobj(sys.stdin.buffer, listed)
        yield Inputs(arguments, image_column, listed)


def is_pattern_or_url(argument: str) -> bool:
    return "://" in argument.removeprefix("file://") or bool(BRACES.search(argument))


def _lines(listed: BinaryIO) -> Iterator[str]:
    """The paths in a list, one to a line or, as from `find -print0`, each before a zero byte."""
    listed.seek(0)
    rest = listed.read(READ_BYTES).removeprefix(codecs.BOM_UTF8)
    if rest.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FovealError("The list of paths is UTF-16. Save it as UTF-8.")
    separator = re.compile(b"\0" if b"\0" in rest else b"[\r\n\0]")
    while rest:
        *lines, rest = separator.split(rest)
        more = listed.read(READ_BYTES)
        if len(rest) > READ_BYTES:
            raise FovealError("Standard input is not a list of paths. Give one path on each line.")
        if not more:
            lines.append(rest.strip(b"\r\n"))
        yield from map(os.fsdecode, filter(bytes.strip, lines))
        rest = rest + more if more else b""


def _expand_braces(pattern: str) -> Iterable[str]:
    """The names that `{000..099}` or `{a,b}` stands for, unless a file has that very name."""
    if not BRACES.search(pattern) or os.path.lexists(pattern):
        return [pattern]
    if math.prod(abs(int(b) - int(a)) + 1 for a, b in RANGE.findall(pattern)) > MAX_PATTERN_NAMES:
        raise FovealError(f"A pattern may stand for {MAX_PATTERN_NAMES:,} files. Narrow its range.")
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:  # Its braces are unbalanced.
        return [pattern]


def _checked(name: str) -> str:
    """A path or URL as the rows give it. Errors never repeat a URL, which may hold a secret."""
    if "://" not in name:
        return str(Path(name))
    if WEB_URL.match(name):
        if re.search(r"://[^/]*@|\?", name) or not is_container(name):
            raise FovealError(
                "An http:// or https:// URL must name a tar or a Parquet file, with no credentials "
                "or query. Download anything else first."
            )
        return name
    if not name.lower().startswith(("s3:", "file:")):
        raise FovealError("Foveal scores paths, and URLs of s3, http or https. Give one of those.")
    return str(locate(name))
