"""Data set cards: the README.md whose YAML tells Hugging Face `datasets` how to load a folder."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

import yaml

from foveal.runtime.errors import FovealError

CARD_NAME = "README.md"
FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---[ \t]*(?:\n|$)(.*)", re.DOTALL)
# `datasets` refuses files that do not have these sizes.
SIZES = ("splits", "download_size", "dataset_size", "download_checksums")
# What `datasets` decodes a tar's member to, by its suffix. The type of an array cannot be told.
MEMBER_TYPES = {
    **dict.fromkeys(("jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "gif"), "image"),
    **dict.fromkeys(("tif", "tiff", "bmp", "jp2", "ppm", "pgm", "pnm", "tga"), "image"),
    **dict.fromkeys(("txt", "text", "transcript"), "string"),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), "int64"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **dict.fromkeys(("npy", "npz", "pth", "ten", "tb", "mp", "msg", "cbor"), None),
}


class TarCard:
    """Lists the samples' parts, if they differ. `datasets` takes all to be like the first five."""

    def __init__(self) -> None:
        self._parts: set[str] = set()
        self._first: dict[str, object] | None = None
        self._is_needed = False

    def add(self, parts: dict[str, bytes]) -> None:
        self._parts.update(parts)
        if self._is_needed:
            return
        shapes: dict[str, object] = dict.fromkeys(parts)
        for part in parts:
            if _type_of(part) == "json":
                with suppress(ValueError, RecursionError):
                    shapes[part] = _shape(json.loads(parts[part]))
        self._first = self._first or shapes
        self._is_needed = shapes != self._first

    def write(self, folder: Path) -> None:
        """A Parquet source's own card is left in place."""
        types = {part: _type_of(part) for part in sorted(self._parts) if part}
        types |= {"__key__": "string", "__url__": "string"}
        features = [{"name": part, "dtype": kind} for part, kind in types.items() if kind]
        if self._is_needed and not (folder / CARD_NAME).exists():
            _write(folder, {"dataset_info": {"features": features}}, "Made by `foveal select`.\n")


def find_card(root: Path, files: Collection[Path]) -> Path | None:
    """The card in `root`, or one a little above it that lists some of the files."""
    for folder in root, *root.parents[:2]:
        if (card := folder / CARD_NAME).is_file():
            fields, _ = _trimmed(card, [file.relative_to(folder) for file in files])
            if fields.get("configs") or (folder == root and fields):
                return card
    return None


def copy_card(card: Path, files: Iterable[Path], folder: Path) -> None:
    """Write the card as it applies to a selection with these files."""
    _write(folder, *_trimmed(card, files))


def _type_of(part: str) -> str | None:
    return MEMBER_TYPES.get(part.rpartition(".")[2].lower(), "binary")


def _shape(value: object) -> object:
    """A JSON value with each number and text replaced by its type."""
    if isinstance(value, dict):
        return frozenset((name, _shape(item)) for name, item in value.items())
    return (list, frozenset(map(_shape, value))) if isinstance(value, list) else type(value)


def _trimmed(card: Path, files: Iterable[Path]) -> tuple[dict[str, Any], str]:
    """A card's fields and text, less its sizes and the configs and splits that have no file."""
    names = [file.as_posix() for file in files]
    if not (parts := FRONT_MATTER.match(card.read_text("utf-8-sig", "surrogateescape"))):
        return {}, ""
    try:
        fields = dict(yaml.safe_load(parts[1]) or {})
        infos = _as_list(fields.get("dataset_info") or [])
        for info in infos:
            for size in SIZES:
                info.pop(size, None)
        if configs := fields.pop("configs", None):
            kept = [config for config in configs if _trim_config(config, names)]
            fields |= {"configs": kept} if kept else {}
            if infos:
                left = {config["config_name"] for config in kept}
                fields["dataset_info"] = [
                    i for i in infos if i.get("config_name", "default") in left
                ]
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError):
        raise FovealError(f"Cannot read the YAML at the top of {card}. Fix or move it.") from None
    return fields, parts[2]


def _trim_config(config: dict[str, Any], names: list[str]) -> bool:
    """Drop the patterns that match none of the names, and return whether any is left."""

    def used(patterns: Any) -> list[Any]:
        kept = []
        for entry in _as_list(patterns):
            if isinstance(entry, dict):
                if paths := used(entry["path"]):
                    kept.append(entry | {"path": paths})
            else:
                pattern = posixpath.normpath(posixpath.join(config.get("data_dir", ""), entry))
                if matching(names, pattern.replace("**/", "*")):
                    kept.append(entry)
        return kept

    if "data_files" not in config:
        return bool(used("*"))
    config["data_files"] = used(config["data_files"])
    return bool(config["data_files"])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _write(folder: Path, fields: dict[str, Any], text: str) -> None:
    card = f"---\n{yaml.safe_dump(fields, sort_keys=False)}---\n{text}"
    with (folder / CARD_NAME).open("x", encoding="utf-8", errors="surrogateescape") as file:
        file.write(card)
