"""Reads the chosen rows of a Parquet file, as they are or as samples with parts."""

import base64
import json
import math
from collections.abc import Iterator
from typing import Any

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import format_of
from foveal.shards.containers.parquet import (
    binary_columns,
    image_bytes,
    keyed_batches,
    open_parquet,
    scored_column,
)
from foveal.tools.score_files.row import Score
from foveal.tools.select.samples import Item, Wanted, add_part, image_suffix

CAPTION_COLUMNS = ("txt", "caption", "text")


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
        return image_suffix(content)
    return f"{column}.{image_suffix(content)}" if format_of(content) else column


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
