"""Reads the chosen samples from Parquet files and photo files, each with all of its parts."""

import base64
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import format_of
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.containers import is_parquet, read_samples
from foveal.shards.containers.parquet import (
    binary_columns,
    image_bytes,
    keyed_batches,
    open_parquet,
    scored_column,
)
from foveal.tools.score_files.changes import Changes
from foveal.tools.score_files.row import Score
from foveal.tools.select.output_layout import Layout

CAPTION_COLUMNS = ("txt", "caption", "text")


class Item(NamedTuple):
    """A chosen sample. Its parts are named by what follows the stem, such as `jpg` or `txt`."""

    path: str  # As the scores give it, since a whole path may be private.
    key: str | None
    score: float | None
    stem: str  # Untrusted.
    image: str
    parts: dict[str, bytes]
    folder: Path = Path()  # Where it goes in the selection.


class Wanted:
    """The chosen rows of one container, by key. The scores call it `name`."""

    def __init__(
        self, name: str, path: str, rows: dict[str, Score], layout: Layout, changes: Changes
    ) -> None:
        self.name, self.path, self.rows = name, path, rows
        self.layout, self.folder, self.changes = layout, layout.folder(path), changes
        self._missing = set(rows)

    def take(self, key: str) -> Score | None:
        """The row of a key that was chosen, which then counts as found."""
        if key not in self.rows:
            # A spreadsheet saves 000000012 as 12.
            key, whole = without_zeros(key), key
            if key not in self.rows or self._spellings[key] != [whole]:
                return None
        self._missing.discard(key)
        return self.rows[key]

    def check_all_found(self) -> None:
        if self._missing:
            raise FovealError(
                f"{self.path} lacks {pluralize(len(self._missing), 'chosen sample')} "
                f"({summarize_names(sorted(self._missing))}). Either it has changed, or a "
                "spreadsheet has changed the keys. Score it again."
            )

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """The container's keys by how a spreadsheet would save them. It costs a second reading."""
        if is_parquet(self.path):
            with open_parquet(self.path) as file:
                keys = [key for batch, _ in keyed_batches(file, []) for key in batch]
        else:
            keys = [sample.key for sample in read_samples(self.path) if sample.image is not None]
        spellings = defaultdict(list)
        for key in keys:
            spellings[without_zeros(key)].append(key)
        return spellings


def parquet_rows(wanted: Wanted) -> Iterator[tuple[Any, list[tuple[str, Score, str]]]]:
    """Batches of the chosen rows, with the key, score and scored column of each row."""
    import pyarrow as pa

    with open_parquet(wanted.path) as file:
        named = {row.image_column for row in wanted.rows.values()}
        columns = {name: scored_column(file, wanted.path, name) for name in named}
        for keys, batch in keyed_batches(file):
            kept, rows = [], []
            for n, key in enumerate(keys):
                if row := wanted.take(key):
                    # Arrow's own filter cannot take the types string_view and binary_view.
                    kept.append(batch.slice(n, 1))
                    column = columns[row.image_column]
                    if not (image := image_bytes(kept[-1][column])[0]):
                        raise FovealError(f"{wanted.path} has no image for {key}. Score it again.")
                    wanted.changes.check_sample(row, image)
                    rows.append((key, row, column))
            if rows:
                yield pa.concat_batches(kept), rows
    wanted.check_all_found()


def parquet_items(wanted: Wanted) -> Iterator[Item]:
    """A row's images and other bytes become parts, its caption `txt`, and the rest `json`."""
    partitions = wanted.layout.partitions(wanted.path)
    for batch, rows in parquet_rows(wanted):
        cells = {column: image_bytes(batch[column]) for column in binary_columns(batch.schema)}
        others = {name: batch[name] for name in batch.schema.names if name not in cells}
        classes = _class_names(batch.schema)
        for n, (key, row, scored) in enumerate(rows):
            record: dict[str, Any] = dict(partitions)
            record |= {name: _to_python(column[n]) for name, column in others.items()}
            for name, names in classes.items():
                if isinstance(number := record.get(name), int):
                    record.setdefault(f"{name}_name", names.get(number))
            parts: dict[str, bytes] = {}
            for column in dict.fromkeys([scored, *cells]):
                if content := cells[column][n]:
                    add_part(parts, _part_name(column, content, is_first=not parts), content)
            if isinstance(record.get("json"), str):
                add_part(parts, "json", record.pop("json").encode())
            for name in CAPTION_COLUMNS:
                if isinstance(record.get(name), str):
                    parts.setdefault("txt", record[name].encode())
            add_part(parts, "json", json.dumps(_for_json(record)).encode())
            yield Item(wanted.name, key, row.score, key, next(iter(parts)), parts, wanted.folder)


def photo_item(
    photo: Path, path: str, score: float | None, name: Path, sidecars: Iterable[Path]
) -> Item:
    """A photo file as a sample called `name`, with its sidecars. The scores call it `path`."""
    content = photo.read_bytes()
    image = name.suffix[1:].lower() or _extension(content)
    parts = {image: content}
    for sidecar in sidecars:
        part = sidecar.name.removeprefix(name.stem) if sidecar.name.startswith(name.stem) else ""
        add_part(parts, (part or sidecar.suffix).lstrip("._").lower(), sidecar.read_bytes())
    return Item(path, None, score, name.with_suffix("").as_posix(), image, parts)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """The names of the classes in each column for which Hugging Face `datasets` recorded them."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        labels = ((name, f) for name, f in features if isinstance(f, dict))
        return {n: dict(enumerate(f["names"])) for n, f in labels if f.get("_type") == "ClassLabel"}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _part_name(column: str, content: bytes, *, is_first: bool) -> str:
    """Such as `jpg` for a row's first image, `mask.png` for another, and `npy` for other bytes."""
    if is_first:
        return _extension(content)
    return f"{column}.{_extension(content)}" if format_of(content) else column


def _to_python(cell: Any) -> Any:
    """An Arrow scalar's value. A time that Python cannot hold, as with nanoseconds, is text."""
    try:
        return cell.as_py()
    except (ValueError, OverflowError):
        import pyarrow as pa

        if isinstance(cell, pa.StructScalar):
            return {name: _to_python(value) for name, value in cell.items()}
        if isinstance(cell, pa.ListScalar):
            return list(map(_to_python, cell.values))
        return cell.cast(pa.string()).as_py()


def _for_json(cell: Any) -> Any:
    """JSON has no bytes, dates or NaN. They become Base64, text and null."""
    match cell:
        case dict():
            return {name: _for_json(value) for name, value in cell.items()}
        case list() | tuple():
            return list(map(_for_json, cell))
        case bytes():
            return base64.b64encode(cell).decode()
        case float():
            return cell if math.isfinite(cell) else None
    return cell if isinstance(cell, int | None) else str(cell)


def add_part(parts: dict[str, bytes], name: str, content: bytes) -> None:
    """Add a part under a name that is safe in a file's name, and that replaces no other."""
    name = re.sub(r"[/\\\0]", "_", name)
    while name in parts:
        name = f"other.{name}"
    parts[name] = content


def _extension(image: bytes) -> str:
    kind = format_of(image) or "bin"
    return {"JPEG": "jpg", "HEIF": "heic"}.get(kind, kind.split()[-1].lower())


def without_zeros(key: str) -> str:
    return (key.lstrip("0") or "0") if key.isdigit() else key
