"""A run's folder: which run it holds, how far that has come, and how it grows or is replaced."""

import math
import shutil
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME, inside
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.run_files import (
    BEST,
    FINISHED_REPLACEMENT,
    LAST,
    LOG,
    REPLACEMENT,
    RESULTS,
    SUMMARY,
)
from foveal.runtime.terminal import say
from foveal.shards.store import Store
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.checkpoint import Checkpoint, read_summary
from foveal.train.checkpoints.own_code import advice_on_edit
from foveal.train.checkpoints.recipe_check import check_recipe
from foveal.train.models import MODELS
from foveal.train.schedule import PhasePlan, resolve_schedule

START_ANEW = "To start anew, change --out or add --overwrite."


class RunStatus(StrEnum):
    """How far a run has come. `foveal reproduce` shows the values."""

    NEW = "to train"
    BEGUN = "to resume"
    FINISHED = "finished"


class ResumeState(NamedTuple):
    """A run's status, and the checkpoint to resume from if it has saved one."""

    status: RunStatus
    last: Checkpoint | None = None
    longer: Card | None = None  # The card to go on with, if the run is given more epochs.


class RunMismatch(FovealError):
    """The folder holds another run than the one asked for, or one that cannot resume."""


def inspect_run_dir(
    folder: Path, card: Card, store: Store, *, may_extend: bool = False
) -> ResumeState:
    """How far the run that `card` describes has come in `folder`. May raise RunMismatch.

    With `may_extend`, a run that differs only by having fewer epochs counts as its beginning.
    """
    check_output_folder(folder, SUMMARY)
    if not (folder / SUMMARY).exists():
        return ResumeState(RunStatus.NEW)
    earlier, state = read_summary(folder)
    if not any(folder.rglob("*.pt")):
        return ResumeState(RunStatus.NEW)  # It failed before it saved a checkpoint.
    longer = None
    if may_extend and _asks_for_more(earlier, card):
        card = longer = _extend(folder, earlier, card, store)
    else:
        _check_same_run(folder, earlier, card, store)
    try:
        earlier.check_fits(store)
        last = Checkpoint.load(inside(folder, LAST)) if (folder / LAST).exists() else None
    except FovealError as error:
        raise RunMismatch(str(error)) from None
    # run.json is written before last.pt, so it decides only if last.pt has been deleted.
    finished = (last.train_state() if last else state).finished
    if finished and (folder / BEST).exists():
        if last and last.card.schedule != card.schedule:
            return ResumeState(RunStatus.BEGUN, last, longer)
        return ResumeState(RunStatus.FINISHED, None, longer)
    if finished and last:
        raise RunMismatch(
            f"{folder} holds a finished run that has lost its {BEST}, "
            f"and {LAST} has only the last epoch's weights."
        )
    return ResumeState(RunStatus.BEGUN, last, longer)


def _check_same_run(folder: Path, earlier: Card, card: Card, store: Store) -> None:
    differences = earlier.settings.differences(card.settings)
    has_other_data = (earlier.data_digest, earlier.task) != (card.data_digest, card.task)
    # The default threshold and label rule follow the labels.
    if has_other_data and differences.keys() <= {"threshold", "label_rule"}:
        try:  # The same photos have other digests if they were decoded in another way.
            check_recipe(earlier.recipe, card.views, store)
        except FovealError as error:
            raise RunMismatch(str(error)) from None
        raise RunMismatch(f"{folder} holds a run on other photos, labels or splits.")
    for cause in "model", "fine_tune":  # Other settings follow from these.
        if cause in differences:
            # Fine-tuning was once the default on a GPU.
            lacks_option = cause == "fine_tune" and earlier.settings.fine_tune
            advice = " To resume it, add --fine-tune." if lacks_option else ""
            raise RunMismatch(f"{folder} holds a run with {differences[cause]}.{advice}")
    if differences:
        raise RunMismatch(f"{folder} holds a run with {', '.join(differences.values())}.")
    if earlier.schedule != card.schedule:
        raise RunMismatch(f"{folder} holds a run with another schedule, as its {SUMMARY} shows.")
    for name in earlier.own_code:
        kind = "model" if name == earlier.settings.model else "loss"
        if how_to_accept := advice_on_edit(kind, name, earlier.own_code):
            raise RunMismatch(
                f"{folder} holds a run from before the code of {name} was edited. {how_to_accept}"
            )


def _extend(folder: Path, earlier: Card, card: Card, store: Store) -> Card:
    """The `earlier` run with `card`'s epochs. Only its last phase grows: the rest are behind it."""
    _check_same_run(folder, earlier, shorter := _with_epochs_of(earlier, card), store)
    (*before, last), epochs = shorter.phases, card.phases[-1].epochs
    if epochs > last.epochs:
        steps = last.epochs * math.ceil(earlier.photos["train"] / earlier.settings.batch_size)
        if steps >= (earlier.settings.max_steps or math.inf):
            raise RunMismatch(
                f"{folder} holds a run that --max-steps {earlier.settings.max_steps} ends, "
                "so more --epochs would add nothing."
            )
        if not (folder / LAST).exists():
            raise RunMismatch(f"{folder} holds a run with fewer --epochs, and no {LAST} to extend.")
    longer = replace(last, epochs=epochs, first_epochs=last.first_epochs or last.epochs)
    return _with_schedule(shorter, shorter.schedule | {card.settings.model: [*before, longer]})


def _asks_for_more(earlier: Card, card: Card) -> bool:
    """Whether `card` has more epochs than `earlier`, or repeats the command that extended it."""

    def names(one: Card) -> dict[str, list[str]]:
        return {model: [phase.name for phase in phases] for model, phases in one.schedule.items()}

    done, asked = earlier.phases[-1], card.phases[-1].epochs
    # --epochs sets a head phase too. Any other length for it is another run.
    keeps_head = card.settings.head_epochs in (earlier.settings.head_epochs, asked)
    is_repeat = asked == done.epochs and done.first_epochs is not None
    return names(earlier) == names(card) and keeps_head and (asked > done.epochs or is_repeat)


def _with_epochs_of(earlier: Card, card: Card) -> Card:
    """`card`, with every phase as long as in `earlier`."""
    schedule = {
        model: [
            replace(phase, epochs=old.epochs, first_epochs=old.first_epochs)
            for phase, old in zip(phases, earlier.schedule[model], strict=True)
        ]
        for model, phases in card.schedule.items()
    }
    return _with_schedule(card, schedule)


def _with_schedule(card: Card, schedule: dict[str, list[PhasePlan]]) -> Card:
    settings = resolve_schedule(card.settings, schedule[card.settings.model])
    return replace(card, settings=settings, schedule=schedule)


def choose_run_dir(
    folder: Path, card: Card, store: Store, overwrite: bool, is_parent: bool
) -> tuple[Path, ResumeState]:
    """Where a run trains, and how far it has come: `folder`, or a subfolder to replace it.

    An unfinished run resumes even with `overwrite`, so repeating a command loses nothing. Its
    finished parents, and a swap that was interrupted, count as part of its progress.
    """
    was_swapping = complete_swap(folder)
    try:
        resume = inspect_run_dir(folder, card, store, may_extend=not overwrite)
        if resume.status != RunStatus.FINISHED or not overwrite or is_parent or was_swapping:
            return folder, resume
    except RunMismatch as error:
        if not overwrite:
            raise FovealError(f"{error} {START_ANEW}") from None
    say(f"The run in {folder} stays until the new one is finished.")
    return folder / REPLACEMENT, _inspect_replacement(folder, card, store)


def _inspect_replacement(folder: Path, card: Card, store: Store) -> ResumeState:
    """How far `card`'s run has come as the folder's replacement. Any other one is discarded."""
    replacement = inside(folder, REPLACEMENT)
    if (replacement / SUMMARY).exists():
        with suppress(RunMismatch):
            return inspect_run_dir(replacement, card, store)
        (replacement / SUMMARY).unlink()  # First, so that a half-removed run never resumes.
    if replacement.exists():
        shutil.rmtree(replacement)
    replacement.mkdir()
    return ResumeState(RunStatus.NEW)


def accept_replacement(folder: Path) -> None:
    """Swap the finished replacement in. If this is killed, the next command completes it."""
    (folder / REPLACEMENT).rename(folder / FINISHED_REPLACEMENT)
    complete_swap(folder)


def complete_swap(folder: Path) -> bool:
    """Move a finished replacement's files in, and say whether there were any.

    Every step can be repeated. best.pt is never missing, and changes last, so until the swap is
    done the folder still gives the old model, also to --init.
    """
    new = inside(folder, FINISHED_REPLACEMENT)
    if not new.exists():
        return False
    has_model = (new / BEST).exists()
    if (new / SUMMARY).exists():  # Nothing has moved yet.
        remove_run(folder, new)
        (new / SUMMARY).replace(folder / SUMMARY)
    files = [file for file in new.rglob("*") if file.is_file() and file.name != LOCK_NAME]
    for file in sorted(files, key=lambda file: (file == new / BEST, file.name == LAST)):
        target = inside(folder, str(file.parent.relative_to(new)))
        target.mkdir(parents=True, exist_ok=True)
        file.replace(target / file.name)
    shutil.rmtree(new)
    return has_model


def remove_run(folder: Path, successor: Path | None = None) -> None:
    """Remove what a run wrote, except its summary and the files that `successor` will replace.

    Anything else that the user keeps there stays, other runs included.
    """
    if not (folder / SUMMARY).exists():
        return
    card, _ = read_summary(folder)
    parents = [name for name in MODELS if name in card.schedule and name != card.settings.model]
    files = [Path(name, own) for name in parents for own in (SUMMARY, LOCK_NAME)]
    for run in map(Path, (".", *parents)):
        events = inside(folder, str(run / LOG)).glob("events.out.tfevents.*")
        files += [run / name for name in RESULTS]
        files += [run / LOG / event.name for event in events]
    for file in files:
        if not (successor and (successor / file).exists()):
            (folder / file).unlink(missing_ok=True)
    for name in parents:
        for subfolder in folder / name / LOG, folder / name:
            with suppress(OSError):  # It still holds files.
                subfolder.rmdir()
