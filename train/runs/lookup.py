"""What a RUN argument names: a run on disk, or a built-in model."""

import json
import os
from contextlib import suppress
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.run_files import (
    BEST,
    SUMMARY,
    is_run,
)
from foveal.train.builtin import NAMES
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.runs.series import read_series


def load_run(run: str | os.PathLike[str]) -> Checkpoint:
    """Open a checkpoint file, a run's best one, or else the built-in model of that name."""
    name = os.fspath(run)
    if series := read_series(Path(run)):
        first = series.folders(Path(run))[0]
        raise FovealError(f"{run} holds a run for each fold or seed. Give one, such as {first}.")
    return load_builtin(name) if name in NAMES and not is_run(Path(run)) else Checkpoint.load(run)


def is_unfinished(run: Path) -> bool:
    """Whether this is a run's folder whose summary says that training has not ended."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # best.pt works without a summary.
        return not json.loads((run / SUMMARY).read_bytes())["progress"]["finished"]
    return False


def check_finished(run: Path) -> None:
    if is_unfinished(run):
        best = run / BEST
        so_far = f", or give {best} for its best epoch so far" if best.exists() else ""
        raise FovealError(
            f"The run in {run} is unfinished. Repeat its command to finish it{so_far}."
        )
