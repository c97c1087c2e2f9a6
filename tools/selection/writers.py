"""Writes chosen samples into a new folder, as tars, Parquet or files."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from foveal.runtime.files import PARTIAL_SUFFIX
from foveal.runtime.text import as_csv
from foveal.shards.tars import TarWriter
from foveal.tools.selection.sources import Item

Thing = TypeVar("Thing")

SAMPLES_PER_TAR = 10_000
FILE_BYTES = 1 << 30
ROW_GROUP_BYTES, ROW_GROUP_BATCHES = 16 << 20, 1000
LONGEST_STEM = 180  # In bytes. It leaves room for a number and an extension.
LIST_NAME = "selection.csv"


class Stems:
    """Turns untrusted stems into WebDataset keys that stay in their folder and never repeat.

    `flat` ones name the files of one folder, on a disk that may ignore case.
    """

    def __init__(self, *, flat: bool) -> None:
        self._flat = flat
        self._counts: dict[str, int] = {}

    def __call__(self, stem: str) -> str:
        *folders, name = [part for part in re.split(r"[/\\\0]", stem) if part.strip(".")] or ["_"]
        stem = "/".join([*folders, name.replace(".", "_")])
        if self._flat:
            stem = os.fsencode(re.sub(r'[/.<>:"|?*\x00-\x1f]', "_", stem))[:LONGEST_STEM].decode(
                errors="ignore"
            )
        elif stem.startswith("__"):  # WebDataset skips the likes of `__index__`.
            stem = f"x{stem}"
        return self.unused(stem or "_")

    def unused(self, stem: str) -> str:
        folded = unicodedata.normalize("NFC", stem.casefold()) if self._flat else stem
        number = self._counts[folded] = self._counts.get(folded, 0) + 1
        return stem if number == 1 else self.unused(f"{stem}_{number}")


def write_tars(items: Iterable[Item], folder: Path) -> None:
    """Also lists where each sample came from, since a key may have had to change."""
    stems = Stems(flat=False)
    with _new_file(folder / LIST_NAME) as listing:
        listing.write(as_csv([["path", "key", "score", "tar", "new_key"]]).encode())
        for number, run in enumerate(_runs(items, _item_bytes, FILE_BYTES, SAMPLES_PER_TAR)):
            with _new_file(folder / (name := f"{number:05}.tar")) as file:
                tar = TarWriter(file, [])
                for item in run:
                    stem = stems(item.stem)
                    for part, content in item.parts.items():
                        tar.write_member(f"{stem}.{part}" if part else stem, content)
                    listing.write(as_csv([[item.path, item.key, item.score, name, stem]]).encode())
                tar.finish()


def write_files(items: Iterable[Item], folder: Path) -> None:
    """Every part becomes a file directly in the folder, whatever its name says."""
    stems = Stems(flat=True)
    for entry in folder.iterdir():
        stems.unused(entry.name.partition(".")[0])
    for item in items:
        stem = stems(item.stem)
        for part, content in item.parts.items():
            name = f"{stem}.{part}" if part else stem
            # Files with that suffix are cleared away as unfinished.
            with (folder / name.replace(PARTIAL_SUFFIX, f"{PARTIAL_SUFFIX}_")).open("xb") as file:
                file.write(content)


def write_parquet(batches: Iterable[Any], folder: Path) -> None:
    """Write Arrow batches as they are. One with other columns starts a new file."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    numbers = count()
    for schema, alike in groupby(batches, lambda batch: batch.schema):
        for run in _runs(alike, _batch_bytes, FILE_BYTES):
            path = folder / f"part-{next(numbers):05}.parquet"
            with _new_file(path) as file, ParquetWriter(file, schema) as writer:
                for group in _runs(run, _batch_bytes, ROW_GROUP_BYTES, ROW_GROUP_BATCHES):
                    writer.write_table(pa.Table.from_batches(group, schema))


def as_batches(items: Iterable[Item]) -> Iterator[Any]:
    """Arrow batches with the same columns, whatever parts the samples have."""
    import pyarrow as pa

    text, binary = pa.string(), pa.binary()
    names = {"key": text, "path": text, "score": pa.float64()}
    parts = {"image": binary, "txt": text, "json": text, "other": pa.map_(text, binary)}
    for run in _runs(items, _item_bytes, ROW_GROUP_BYTES, ROW_GROUP_BATCHES):
        yield pa.RecordBatch.from_pylist(list(map(_as_row, run)), pa.schema(names | parts))


def _as_row(item: Item) -> dict[str, object]:
    def utf8(name: str) -> bytes:
        return name.encode(errors="backslashreplace")

    parts = dict(item.parts)
    row = {"key": utf8(item.key or item.stem), "path": utf8(item.path), "score": item.score}
    row["image"] = parts.pop(item.image)
    for name in "txt", "json":
        with suppress(KeyError, UnicodeError):  # Text that is not UTF-8 stays among the others.
            row[name] = parts[name].decode()
            del parts[name]
    return row | {"other": [(utf8(name), content) for name, content in parts.items()]}


def _runs(
    things: Iterable[Thing], size: Callable[[Thing], int], most_bytes: int, most: int | None = None
) -> Iterator[Iterator[Thing]]:
    """Split a stream into runs that end at a size or a count. Use each up before the next."""
    rest = iter(things)

    def run(first: Thing) -> Iterator[Thing]:
        total = 0
        for number, thing in enumerate(chain([first], rest), 1):
            yield thing
            total += size(thing)
            if total >= most_bytes or number == most:
                return

    return map(run, rest)


def _item_bytes(item: Item) -> int:
    return sum(map(len, item.parts.values()))


def _batch_bytes(batch: Any) -> int:
    return int(batch.get_total_buffer_size())


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
