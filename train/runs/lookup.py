"""What a RUN argument names: a run on disk, or a built-in model."""

import json
import os
from contextlib import suppress
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME
from foveal.train.builtin import NAMES, load_builtin
from foveal.train.checkpoints.checkpoint import BEST, LAST, Checkpoint
from foveal.train.runs.directory import (
    COPIES,
    CURVES,
    FINISHED_REPLACEMENT,
    LOG,
    REPLACEMENT,
    SUMMARY,
)
from foveal.train.runs.series import SERIES, read_series

RUN_FILES = (BEST, LAST, SUMMARY, CURVES, LOG, COPIES, REPLACEMENT, FINISHED_REPLACEMENT, LOCK_NAME)
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt")
ZIP_MAGIC = b"PK\x03\x04"  # How a checkpoint starts, under any name.


def load_run(run: str | os.PathLike[str]) -> Checkpoint:
    """Open a checkpoint file, a run's best one, or else the built-in model of that name."""
    name = os.fspath(run)
    if series := read_series(Path(run)):
        first = series.folders(Path(run))[0]
        raise FovealError(f"{run} holds a run for each fold or seed. Give one, such as {first}.")
    return load_builtin(name) if name in NAMES and not is_run(Path(run)) else Checkpoint.load(run)


def is_run(path: Path) -> bool:
    """Whether `path` is a checkpoint or holds any of a run's files, whole or not."""
    if os.path.isdir(path):  # noqa: PTH112 - it never raises
        return any(os.path.lexists(path / name) for name in (*RUN_FILES, SERIES))
    if path.suffix.lower() in CHECKPOINT_SUFFIXES or path.name == SUMMARY:
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    return False


def is_unfinished(run: Path) -> bool:
    """Whether this is a run's folder whose summary says that training has not ended."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # best.pt works without a summary.
        return not json.loads((run / SUMMARY).read_bytes())["progress"]["finished"]
    return False


def check_finished(run: Path) -> None:
    if is_unfinished(run):
        so_far = f", or give {run / BEST} for its best epoch so far" * (run / BEST).exists()
        raise FovealError(
            f"The run in {run} is unfinished. Repeat its command to finish it{so_far}."
        )
