"""Streams the rows of a Parquet file that holds encoded images, with a key for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import format_of
from foveal.shards.containers.sample import Sample, UniqueKeys
from foveal.shards.containers.streams import open_stream

# In both, the first that a file has counts.
KEY_COLUMNS = ("key", "__key__", "id", "uid")
IMAGE_COLUMNS = ("image", "jpg", "jpeg", "png", "webp", "img", "photo")
BINARY_TYPES = ("binary", "large_binary", "binary_view")
BATCH_ROWS = 64
BUFFER_BYTES = 1 << 20


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


@contextmanager
def open_parquet(path: str) -> Iterator[Any]:
    """Yield a `ParquetFile` that reads a page at a time, however large its row groups are."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with open_stream(path, seekable=True) as stream:
        try:
            yield ParquetFile(
                stream, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise FovealError(
                f"{path} is cut short or damaged, or is not Parquet. "
                "Download or write it again, or leave it out."
            ) from None


def read_parquet(path: str, image_column: str | None = None) -> Iterator[Sample]:
    """Stream a sample for each row."""
    with open_parquet(path) as file:
        column = scored_column(file, path, image_column)
        for keys, batch in keyed_batches(file, [column]):
            for key, image in zip(keys, image_bytes(batch[column]), strict=True):
                yield Sample(key, image, "no image bytes in the row" if image is None else None)


def scored_column(file: Any, path: str, image_column: str | None) -> str:
    """The column to score: `image_column`, or else the file's one column of images."""
    found = [image_column] if image_column else image_columns(file)
    if found and found[0] in _list_columns(file.schema_arrow):
        raise FovealError(
            f"{path} has lists of images in the column {found[0]}, and a row can have only one "
            "score. Write it again with one image in each row."
        )
    if len(found) > 1:
        raise FovealError(
            f"{path} has images in the columns {', '.join(found)}. "
            "Choose one with `foveal score --image-column`."
        )
    if not found or found[0] not in binary_columns(file.schema_arrow):
        raise FovealError(
            f"{path} has no column {f'{image_column} ' if image_column else ''}of image bytes. "
            f"Its columns are {', '.join(file.schema_arrow.names)}."
        )
    return found[0]


def keyed_batches(
    file: Any, columns: Sequence[str] | None = None
) -> Iterator[tuple[list[str], Any]]:
    """Yield record batches of these columns, or all, each after the keys of its rows.

    A row with no key has its number, from 0.
    """
    key = next((name for name in KEY_COLUMNS if name in file.schema_arrow.names), None)
    if columns is not None and key:
        columns = [*columns, key]
    numbers, unique = count(), UniqueKeys()
    for batch in file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
        keys = [str(number) for number in islice(numbers, batch.num_rows)]
        if key:
            cells = zip(batch[key].to_pylist(), keys, strict=True)
            keys = [unique(_as_text(cell) or number) for cell, number in cells]
        yield keys, batch


def image_columns(file: Any) -> list[str]:
    """The column with an image's usual name, or else those whose first rows hold an image."""
    binary = binary_columns(file.schema_arrow)
    if named := [name for name in IMAGE_COLUMNS if name in binary]:
        return named[:1]
    lists = _list_columns(file.schema_arrow)
    if not binary + lists:
        return []
    if (first := next(file.iter_batches(BATCH_ROWS, columns=binary + lists), None)) is None:
        return binary[:1]
    found = [name for name in binary if _has_image(first[name])]
    return found or [name for name in lists if _has_image(first[name].flatten())]


def image_bytes(column: Any) -> list[bytes | None]:
    """The images in a batch's column of bytes, or of Hugging Face's `{bytes, path}`."""
    return [cell["bytes"] if isinstance(cell, dict) else cell for cell in column.to_pylist()]


def binary_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if _holds_bytes(field.type)]


def _list_columns(schema: Any) -> list[str]:
    lists = (field for field in schema if hasattr(field.type, "value_field"))
    return [field.name for field in lists if _holds_bytes(field.type.value_type)]


def _holds_bytes(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return "bytes" in kind.names and _holds_bytes(kind["bytes"].type)
    return str(kind.value_type if types.is_dictionary(kind) else kind) in BINARY_TYPES


def _has_image(column: Any) -> bool:
    return any(map(format_of, filter(None, image_bytes(column))))


def _as_text(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell)
