"""The names of a run's files, and which paths are runs."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foveal.runtime.files import LOCK_NAME

BEST, LAST, SUMMARY = "best.pt", "last.pt", "run.json"
CURVES, LOG, COPIES = "curves.png", "tensorboard", "copies-left-out.txt"
SERIES = "runs.json"  # In the folder above the runs of several folds or seeds.
FIT_REPORT = "foveal-fit.json"  # `foveal fit` writes it first, and replaces only runs that have it.
# Subfolders for the run that replaces this one: while it trains, and while its files move in.
REPLACEMENT, FINISHED_REPLACEMENT = ".replacement", ".replacement-finished"

RESULTS = (BEST, LAST, CURVES, COPIES, FIT_REPORT)  # These go when a run is replaced.
RUN_FILES = (*RESULTS, SUMMARY, LOG, SERIES, REPLACEMENT, FINISHED_REPLACEMENT)
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt")
ZIP_MAGIC = b"PK\x03\x04"  # How a checkpoint starts, under any name.


def is_surely_run(names: Collection[str]) -> bool:
    """Whether a folder with these files is a run beyond doubt, so a search for photos skips it."""
    return FIT_REPORT in names or (SUMMARY in names and BEST in names)


def is_run(path: Path) -> bool:
    """Whether `path` is a checkpoint or holds any of a run's files, whole or not."""
    if not os.path.isdir(path):  # noqa: PTH112 - it never raises
        return _is_run_file(path)
    if any(os.path.lexists(path / name) for name in RUN_FILES):
        return True
    # Stores and selections have a lock too, so it marks a run only if nothing else is there.
    is_locked = os.path.lexists(path / LOCK_NAME)
    return is_locked and all(entry.name.startswith(".") for entry in path.iterdir())


def _is_run_file(path: Path) -> bool:
    if path.suffix.lower() in CHECKPOINT_SUFFIXES or path.name == SUMMARY:
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    return False
