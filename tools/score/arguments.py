"""Tells the optional RUN of `foveal score` from its photos."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from foveal.runtime.errors import FovealError
from foveal.runtime.run_files import BEST, is_run
from foveal.runtime.storage import locate, on_disk
from foveal.runtime.terminal import warn
from foveal.shards.containers import is_container
from foveal.tools.score.inputs import STDIN, is_pattern_or_url
from foveal.train.builtin import COMBINED, NAMES
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.runs.lookup import check_finished, load_run
from foveal.train.runs.series import read_series

Argument = TypeVar("Argument", str, Path)


def split_arguments(
    arguments: Sequence[Argument], builtin: str | None
) -> tuple[Path | None, Sequence[Argument]]:
    """Return the run, or None if every argument is to be scored, and what to score."""
    first, rest = arguments[0], arguments[1:]
    is_input = os.path.exists(first) or _names_data(str(first))  # noqa: PTH110 - it never raises
    # A mistyped run must be an error, and not a missing photo that a built-in model skips.
    if _is_run(first) or (not (is_input or builtin) and (rest or str(first) in NAMES)):
        if builtin:
            raise FovealError(f"{first} is a run, and --model names another model. Drop one.")
        if not rest:
            raise FovealError(f"{first} names a model. Add the photos to score after it.")
        return on_disk(locate(first)), rest
    if not builtin:
        if str(first) in NAMES:
            warn(f"scoring the photos in {first}. For the model of that name, add --model {first}.")
        if run := next(filter(_is_run, rest), None):
            warn(f"not using the run {run}. To score with it, put it first.")
    return None, arguments


def _names_data(argument: str) -> bool:
    return argument == STDIN or is_container(argument) or is_pattern_or_url(argument)


def _is_run(argument: str | Path) -> bool:
    return is_run(Path(str(argument).removeprefix("file://")))


def load_model(run: Path | None, builtin: str | None) -> Checkpoint:
    """The finished run if there is one, and else a built-in model."""
    if not run:
        return load_builtin(builtin or COMBINED)
    if not os.path.exists(run) and str(run) not in NAMES:  # noqa: PTH110 - it never raises
        raise FovealError(f"There is no checkpoint at {run}, and no photo or folder of that name.")
    check_finished(run)
    if run.is_dir() and not ((run / BEST).exists() or read_series(run)):
        raise FovealError(
            f"{run} holds a run's files, but there is no checkpoint at {run / BEST}. Finish the "
            f"run or, if this is a folder of photos, put `{COMBINED}` before it."
        )
    return load_run(run)
