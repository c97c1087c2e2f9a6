"""Replaces the folders among a command's arguments with the photos below them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from foveal.pipeline.photos.listing import find_photos, walk
from foveal.runtime.terminal import say
from foveal.runtime.text import pluralize

Item = TypeVar("Item")


def expand(inputs: Iterable[Item], *, report: bool = False) -> Iterator[Item | Path]:
    """Replace each folder with the photos below it. `report` counts other files on stderr."""
    other_files, example = 0, None
    for item in inputs:
        if isinstance(item, str | os.PathLike) and os.path.isdir(item):  # noqa: PTH112 - it never raises
            unreadable: list[Path] = []
            for prefix, names in walk(Path(item), unreadable.append, report=report):
                folder = Path(item, prefix)
                photos = find_photos(folder, names)
                if len(photos) < len(names):
                    other_files += len(names) - len(photos)
                    example = example or folder / min(set(names).difference(photos))
                yield from (folder / name for name in photos)
            yield from unreadable  # So that they get an error, as unreadable files do.
        else:
            yield item
    if report and other_files:
        say(f"Left out {pluralize(other_files, 'other file')} (not photos), such as {example}.")
