"""Reads the chosen samples from tars, Parquet files and photo files, each with all of its parts."""

import base64
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

from foveal.pipeline.decoding.formats import format_of
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.tools.containers import is_parquet, read_samples
from foveal.tools.containers.parquet import (
    binary_columns,
    image_bytes,
    image_columns,
    keyed_batches,
    open_parquet,
)
from foveal.tools.containers.sample import TarMember

SPOOL_BYTES = 32 << 20
CAPTION_COLUMNS = ("txt", "caption", "text")


class Item(NamedTuple):
    """A chosen sample. Its parts are named by what follows the stem, such as `jpg` or `txt`."""

    path: str  # As the scores give it, since a whole path may be private.
    key: str | None
    score: float
    stem: str  # Untrusted.
    image: str
    parts: dict[str, bytes]


class _Spooled(NamedTuple):
    """A tar's member whose content waits in a temporary file."""

    name: str
    problem: str | None
    offset: int
    size: int


class Wanted:
    """The chosen keys of one container, with their scores. The scores call it `name`."""

    def __init__(self, name: str, path: str, scores: dict[str, float]) -> None:
        self.name, self.path, self.scores = name, path, scores
        self._missing = set(scores)

    def take(self, key: str) -> float | None:
        """The score of a key that was chosen, which then counts as found."""
        if key not in self.scores:
            # A spreadsheet saves 000000012 as 12.
            key, whole = _without_zeros(key), key
            if key not in self.scores or self._spellings[key] != [whole]:
                return None
        self._missing.discard(key)
        return self.scores[key]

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
            spellings[_without_zeros(key)].append(key)
        return spellings


def tar_items(wanted: Wanted, scratch: Path) -> Iterator[Item]:
    """The tar is read to its end first, since an unsorted one keeps captions far from images."""
    stems = {_without_zeros(_split(re.sub(r"(#\d+)+$", "", key))[0]) for key in wanted.scores}
    chosen = []
    strays: dict[str, list[_Spooled]] = defaultdict(list)
    with SpooledTemporaryFile(SPOOL_BYTES, dir=str(scratch)) as spool:

        def put(member: TarMember) -> _Spooled:
            return _Spooled(member.name, member.problem, spool.tell(), spool.write(member.content))

        for sample in read_samples(wanted.path):
            if sample.image is None:
                if _without_zeros(sample.key) in stems:
                    strays[sample.key] += map(put, sample.members)
            elif (score := wanted.take(sample.key)) is not None:
                image = next(m.name for m in sample.members if m.content is sample.image)
                chosen.append((sample.key, score, image, list(map(put, sample.members))))
        wanted.check_all_found()
        for key, score, image, members in chosen:
            stem, image_part = _split(image)
            members += (stray for stray in strays.get(stem, ()) if _belongs(stray.name, image))
            parts: dict[str, bytes] = {}
            for name, problem, offset, size in members:
                spool.seek(offset)
                if problem:
                    warn(f"left out {name} in {wanted.path}: {problem}.")
                else:
                    _add(parts, _split(name)[1], spool.read(size))
            yield Item(wanted.name, key, score, stem, image_part, parts)


def parquet_rows(wanted: Wanted) -> Iterator[tuple[Any, list[str], list[tuple[str, float]]]]:
    """Batches of the chosen rows, each with the columns of bytes, and its keys and scores."""
    import pyarrow as pa

    with open_parquet(wanted.path) as file:
        columns = list(dict.fromkeys(image_columns(file) + binary_columns(file)))  # Images first.
        for keys, batch in keyed_batches(file):
            scores = list(map(wanted.take, keys))
            if rows := [(k, s) for k, s in zip(keys, scores, strict=True) if s is not None]:
                # Arrow's own filter cannot take columns of the types string_view and binary_view.
                kept = [batch.slice(n, 1) for n, score in enumerate(scores) if score is not None]
                yield pa.concat_batches(kept), columns, rows
    wanted.check_all_found()


def parquet_items(wanted: Wanted) -> Iterator[Item]:
    """A row's images and other bytes become parts, its caption `txt`, and the rest `json`."""
    for batch, columns, rows in parquet_rows(wanted):
        cells = {column: image_bytes(batch[column]) for column in columns}
        others = {name: batch[name] for name in batch.schema.names if name not in columns}
        for n, (key, score) in enumerate(rows):
            record = {name: _to_python(column[n]) for name, column in others.items()}
            parts: dict[str, bytes] = {}
            for column in columns:
                if content := cells[column][n]:
                    _add(parts, _part_name(column, content, is_first=not parts), content)
            if not parts:
                raise FovealError(f"{wanted.path} has no image for {key}. Score it again.")
            if isinstance(record.get("json"), str):
                _add(parts, "json", record.pop("json").encode())
            for name in CAPTION_COLUMNS:
                if isinstance(record.get(name), str):
                    parts.setdefault("txt", record[name].encode())
            _add(parts, "json", json.dumps(_for_json(record)).encode())
            yield Item(wanted.name, key, score, key, next(iter(parts)), parts)


def photo_item(photo: Path, path: str, score: float, name: Path, sidecars: Iterable[Path]) -> Item:
    """A photo file as a sample called `name`, with its sidecars. The scores call it `path`."""
    content = photo.read_bytes()
    image = name.suffix[1:].lower() or _extension(content)
    parts = {image: content}
    for sidecar in sidecars:
        _add(parts, sidecar.name.removeprefix(f"{name.stem}.").lower(), sidecar.read_bytes())
    return Item(path, None, score, name.with_suffix("").as_posix(), image, parts)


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


def _split(name: str) -> tuple[str, str]:
    """A member's WebDataset key, and what follows its dot."""
    folder, slash, file = name.rpartition("/")
    stem, _, part = file.partition(".")
    return folder + slash + stem, part


def _belongs(member: str, image: str) -> bool:
    """Whether it is `a.json` or `a.1.en.txt` to `a.1.jpg`, and not `a.2.txt`."""
    shorter, longer = sorted((f"{name.rpartition('.')[0]}." for name in (member, image)), key=len)
    return longer.startswith(shorter)


def _add(parts: dict[str, bytes], name: str, content: bytes) -> None:
    """Add a part under a name that is safe in a file's name, and that replaces no other."""
    name = re.sub(r"[/\\\0]", "_", name)
    while name in parts:
        name = f"other.{name}"
    parts[name] = content


def _extension(image: bytes) -> str:
    kind = format_of(image) or "bin"
    return {"JPEG": "jpg", "HEIF": "heic"}.get(kind, kind.split()[-1].lower())


def _without_zeros(key: str) -> str:
    return (key.lstrip("0") or "0") if key.isdigit() else key
