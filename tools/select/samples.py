"""What every kind of source shares: a chosen sample, and the keys wanted from a container."""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import format_of
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.containers import is_parquet, read_samples
from foveal.shards.containers.parquet import (
    keyed_batches,
    open_parquet,
)
from foveal.tools.score_files.changes import Changes
from foveal.tools.score_files.row import Score
from foveal.tools.select.output_layout import Layout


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
            short = without_zeros(key)
            if short not in self.rows or self._spellings[short] != [key]:
                return None
            key = short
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


def add_part(parts: dict[str, bytes], name: str, content: bytes) -> None:
    """Add a part under a name that is safe in a file's name, and that replaces no other."""
    name = re.sub(r"[/\\\0]", "_", name)
    while name in parts:
        name = f"other.{name}"
    parts[name] = content


def image_suffix(image: bytes) -> str:
    kind = format_of(image) or "bin"
    return {"JPEG": "jpg", "HEIF": "heic"}.get(kind, kind.split()[-1].lower())


def without_zeros(key: str) -> str:
    """A key as a spreadsheet saves it: 000000012 becomes 12."""
    return (key.lstrip("0") or "0") if key.isdigit() else key
