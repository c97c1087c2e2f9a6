"""Writes chosen samples into a new folder, as tars, Parquet or files."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from foveal.runtime.files import PARTIAL_SUFFIX
from foveal.runtime.text import as_csv
from foveal.shards.tars import TarWriter
from foveal.tools.select.dataset_cards import TarCard
from foveal.tools.select.samples import Item

Thing = TypeVar("Thing")

SAMPLES_PER_TAR = 10_000
FILE_BYTES = 1 << 30
ROW_GROUP_BYTES, ROW_GROUP_BATCHES = 16 << 20, 1000
LONGEST_STEM = 180  # In bytes. It leaves room for a number and an extension.
LIST_NAME = ".selection.csv"  # Hidden, or Hugging Face `datasets` would load it as data.
IMAGE_FEATURE = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}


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
    stems, card = Stems(flat=False), TarCard()
    with _new_file(folder / LIST_NAME) as listing:
        listing.write(as_csv([["path", "key", "score", "tar", "new_key"]]).encode())
        for path, run in _numbered_files(items, folder, "{:05}.tar", SAMPLES_PER_TAR):
            with _new_file(path) as file:
                tar, name = TarWriter(file, []), path.relative_to(folder).as_posix()
                for item in run:
                    stem = stems(item.stem)
                    card.add(item.parts)
                    for part, content in item.parts.items():
                        tar.write_member(f"{stem}.{part}" if part else stem, content)
                    listing.write(as_csv([[item.path, item.key, item.score, name, stem]]).encode())
                tar.finish()
    card.write(folder)


def write_files(items: Iterable[Item], folder: Path) -> None:
    """Every part becomes a file directly in its sample's folder, whatever its name says."""
    stems: dict[Path, Stems] = {}
    for item in items:
        place = folder / item.folder
        if place not in stems:
            place.mkdir(parents=True, exist_ok=True)
            stems[place] = Stems(flat=True)
            for entry in place.iterdir():
                stems[place].unused(entry.name.partition(".")[0])
        stem = stems[place](item.stem)
        for part, content in item.parts.items():
            name = f"{stem}.{part}" if part else stem
            # Files with that suffix are cleared away as unfinished.
            with (place / name.replace(PARTIAL_SUFFIX, f"{PARTIAL_SUFFIX}_")).open("xb") as file:
                file.write(content)


def write_batches(batches: Iterator[Any], path: Path) -> None:
    """Write one or more Arrow batches as a Parquet file, with their own columns and metadata."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    first = next(batches)
    with _new_file(path) as file, ParquetWriter(file, first.schema) as writer:
        every, size = chain([first], batches), pa.RecordBatch.get_total_buffer_size
        for group in _runs(every, size, ROW_GROUP_BYTES, ROW_GROUP_BATCHES):
            writer.write_table(pa.Table.from_batches(group, first.schema))


def write_parquet(items: Iterable[Item], folder: Path) -> None:
    """The columns are the same whatever parts the samples have, and `datasets` can load them."""
    import pyarrow as pa

    text, binary = pa.string(), pa.binary()
    columns = {"key": text, "path": text, "score": pa.float64()}
    columns |= {"image": pa.struct({"bytes": binary, "path": text}), "txt": text, "json": text}
    columns |= {"other": pa.list_(pa.struct({"name": text, "content": binary}))}
    schema = pa.schema(columns, IMAGE_FEATURE)
    for path, run in _numbered_files(items, folder, "part-{:05}.parquet"):
        groups = _runs(run, _item_bytes, ROW_GROUP_BYTES, ROW_GROUP_BATCHES)
        rows = (list(map(_as_row, group)) for group in groups)
        write_batches((pa.RecordBatch.from_pylist(group, schema) for group in rows), path)


def _numbered_files(
    items: Iterable[Item], folder: Path, pattern: str, most: int | None = None
) -> Iterator[tuple[Path, Iterator[Item]]]:
    """Unused names in the samples' own folders, each with the samples that fill that file."""
    numbers: dict[Path, Iterator[int]] = defaultdict(count)
    for place, alike in groupby(items, lambda item: item.folder):
        paths = (folder / place / pattern.format(number) for number in numbers[place])
        for run in _runs(alike, _item_bytes, FILE_BYTES, most):
            yield next(path for path in paths if not path.exists()), run


def _as_row(item: Item) -> dict[str, object]:
    def utf8(name: str) -> bytes:
        return name.encode(errors="backslashreplace")

    parts = dict(item.parts)
    row: dict[str, object] = {"key": utf8(item.key or item.stem), "path": utf8(item.path)}
    row["score"] = item.score
    row["image"] = {"bytes": parts.pop(item.image), "path": None}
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


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
