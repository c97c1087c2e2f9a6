"""Where the samples of each tar or Parquet file go, so that splits and partitions stay apart."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

from foveal.runtime.errors import FovealError
from foveal.shards.containers import is_parquet
from foveal.tools.select import dataset_cards

# As Hugging Face `datasets` finds splits in names.
SPLIT = re.compile(
    r"(?<![^-._ 0-9])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![^-._ 0-9])"
)
SHARD_OF_SPLIT = re.compile(r"data/[^/]+-\d{5}-of-\d{5}[^/]*")
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Layout:
    """It takes every container that was scored, so that a place does not depend on the choice."""

    def __init__(self, containers: Collection[str]) -> None:
        self._paths = paths = {name: _as_path(name) for name in containers}
        self._shared = shared_folder([path.parent for path in paths.values()])
        self._has_splits = len({_split_of(path) for path in paths.values()}) > 1
        tables = [path for name, path in paths.items() if is_parquet(name)]
        root = shared_folder([table.parent for table in tables])
        while "=" in root.name or SPLIT.fullmatch(root.name):
            root = root.parent
        if any(SHARD_OF_SPLIT.fullmatch(f"{root.name}/{path.name}") for path in tables):
            root = root.parent
        is_local = not any("://" in name for name in containers)
        self.card = dataset_cards.find_card(root, tables) if tables and is_local else None
        self._root = self.card.parent if self.card else root

    def file(self, table: str) -> Path:
        """The name of a Parquet file in its data set, which its chosen rows keep."""
        return self._paths[table].relative_to(self._root)

    def folder(self, container: str) -> Path:
        """The folder for samples that are written to files with new names."""
        path = self._paths[container]
        return path.parent.relative_to(self._shared) / (_split_of(path) if self._has_splits else "")

    def partitions(self, table: str) -> dict[str, str | None]:
        """The columns that a Parquet file's folders give, as `label=cat` does."""
        pairs = (name.split("=", 1) for name in self.file(table).parent.parts if "=" in name)
        return {name: None if value == HIVE_NULL else unquote(value) for name, value in pairs}


def _as_path(container: str) -> Path:
    """An absolute path with no `..`, even for a URL."""
    return Path(os.path.abspath(re.sub(r"^\w+://|^/+", "/", container)))  # noqa: PTH100 - keeps links


def shared_folder(folders: Collection[Path]) -> Path:
    if len(drives := sorted({folder.drive.upper() for folder in folders})) > 1:
        raise FovealError(f"The scored files are on {' and '.join(drives)}. Select from one drive.")
    return Path(os.path.commonpath(list(folders) or [Path("/")]))


def _split_of(path: Path) -> str:
    if SHARD_OF_SPLIT.fullmatch(f"data/{path.name}") and is_parquet(path.name):
        return re.split(r"-\d{5}-of-", path.name)[0].strip(".")
    return found[0] if (found := SPLIT.search(path.name)) else ""
