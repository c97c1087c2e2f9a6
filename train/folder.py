"""A run's folder: whose it is, and how far it has come."""

import json
import shutil
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from foveal.runtime.errors import FovealError, check_format
from foveal.runtime.files import check_folder_is_ours, inside, write_if_changed
from foveal.shards.store import Store
from foveal.train.checkpoint import BEST, FORMAT_VERSION, LAST, Card, Checkpoint
from foveal.train.history import CURVES, LOG, Progress
from foveal.train.models import MODELS

SUMMARY = "run.json"


class Standing(StrEnum):
    NEW = "to train"
    BEGUN = "to resume"
    FINISHED = "finished"


class Found(NamedTuple):
    standing: Standing
    last: Checkpoint | None = None  # What a begun run goes on from, if it has saved anything.


class AnotherRun(FovealError):
    """The folder holds a run that is not the one asked for, or that cannot become it."""


def write_summary(folder: Path, card: Card, progress: Progress) -> None:
    summary = {"format": FORMAT_VERSION, "card": asdict(card), "progress": asdict(progress)}
    write_if_changed(inside(folder, SUMMARY), json.dumps(summary, indent=2).encode())


def look_in(folder: Path, card: Card, store: Store) -> Found:
    """How far the run that `card` describes has come in `folder`."""
    check_folder_is_ours(folder, SUMMARY)
    if not (folder / SUMMARY).exists():
        return Found(Standing.NEW)
    earlier, progress = _read_summary(folder)
    if not (any(folder.glob("*.pt")) or any(folder.glob("*/*.pt"))):
        return Found(Standing.NEW)  # It failed before it had anything to lose.
    if differences := earlier.settings.differences(card.settings):
        raise AnotherRun(f"{folder} holds a run with {', '.join(differences)}.")
    if (earlier.data_digest, earlier.task) != (card.data_digest, card.task):
        raise AnotherRun(f"{folder} holds a run on other photos, labels or splits.")
    try:
        earlier.check_fits(store)
    except FovealError as error:
        raise AnotherRun(str(error)) from None
    last = Checkpoint.load(inside(folder, LAST)) if (folder / LAST).exists() else None
    # The summary is written first, so it alone counts only where last.pt has been tidied away.
    finished = (last.progress() if last else progress).finished
    if finished and (folder / BEST).exists():
        return Found(Standing.FINISHED)
    if finished and last:
        raise AnotherRun(
            f"{folder} holds a finished run that has lost its {BEST}, "
            f"and {LAST} has only the last epoch's weights."
        )
    return Found(Standing.BEGUN, last)


def remove_run(folder: Path) -> None:
    """Only what a run writes: anything else that the user keeps there stays."""
    for name in BEST, LAST, CURVES:
        (folder / name).unlink(missing_ok=True)
    if (folder / LOG).is_dir():
        shutil.rmtree(inside(folder, LOG))
    for name in MODELS:
        if (folder / name / SUMMARY).exists():
            remove_run(inside(folder, name))


def _read_summary(folder: Path) -> tuple[Card, Progress]:
    try:
        summary = json.loads(inside(folder, SUMMARY).read_bytes())
        check_format(folder, summary["format"], FORMAT_VERSION)
        return Card.from_dict(summary["card"]), Progress.from_dict(summary["progress"])
    except (ValueError, LookupError, TypeError):
        raise FovealError(
            f"{folder} holds a {SUMMARY} that is not Foveal's. Give --out a new or empty folder."
        ) from None
