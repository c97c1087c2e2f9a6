"""Carries a run out in its folder: from the start, from what it builds on, or from where it was."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from foveal.runtime.devices import CPU, prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.files import check_folder_is_ours, exclusive, inside
from foveal.runtime.terminal import say, warn
from foveal.shards.store import Store
from foveal.train import ranks
from foveal.train.checkpoint import Card, Checkpoint
from foveal.train.diagnoses import warn_of_collapse, warn_of_leaks
from foveal.train.folder import (
    SUMMARY,
    AnotherRun,
    Found,
    Standing,
    look_in,
    remove_run,
    write_summary,
)
from foveal.train.history import Progress
from foveal.train.loop import Trainer
from foveal.train.plan import Run
from foveal.train.record import Record
from foveal.train.schedule import unused_options
from foveal.train.settings import Settings


def train(
    store: Store,
    settings: Settings,
    folder: Path,
    *,
    device: str = "auto",
    overwrite: bool = False,
    save_seconds: float = 60,
    init: Checkpoint | None = None,
    parents: dict[str, Path] | None = None,
) -> Card:
    """Train into `folder`, or finish the same run there.

    It starts from `init`, else from its model's parents, which are runs of their own: in the
    folders that `parents` gives, or in subfolders.
    """
    run = Run.plan(store, settings, device)
    model = run.model
    if parents is None and (unused := unused_options(model, settings)):
        warn(f"{settings.model} makes no use of {' or '.join(unused)}.")
    with ExitStack() as held:

        def begin() -> Found:
            check_folder_is_ours(folder, SUMMARY)  # Before the lock, which leaves its file there.
            held.enter_context(exclusive(folder))
            found = _found(run, folder, overwrite, is_parent=settings.model in (parents or ()))
            _begin(run, folder, found, init)
            return found

        # Only the leader's model gets its first weights. The others take them as training starts.
        standing, last = ranks.from_leader(begin)
        if standing == Standing.FINISHED:
            return run.card
        if model.parents and not (init or last):
            homes = parents or {name: inside(folder, name) for name in model.parents}
            for name in model.parents:
                parent = replace(settings, model=name)
                train(
                    store,
                    parent,
                    homes[name],
                    device=device,
                    overwrite=overwrite,
                    save_seconds=save_seconds,
                    parents=homes,
                )
            if ranks.is_leader():
                model.warm_start([Checkpoint.load(homes[n]).model(CPU) for n in model.parents])
        _fit(run, folder, last, init, save_seconds)
    return run.card


def _found(run: Run, folder: Path, overwrite: bool, is_parent: bool) -> Found:
    """An unfinished run resumes even with `overwrite`, so repeating a command loses nothing.

    Its finished parents are part of what it has done so far.
    """
    try:
        found = look_in(folder, run.card, run.data.store)
    except AnotherRun as error:
        if not overwrite:
            raise FovealError(f"{error} To start anew, change --out or add --overwrite.") from None
        return Found(Standing.NEW)
    is_replaced = overwrite and found.standing == Standing.FINISHED and not is_parent
    return Found(Standing.NEW) if is_replaced else found


def _begin(run: Run, folder: Path, found: Found, init: Checkpoint | None) -> None:
    if found.standing == Standing.FINISHED:
        say(f"{folder} is already finished.")
    elif found.last:
        say(f"Resuming {folder} from its last checkpoint.")
        run.model.load_state_dict(found.last.weights)
    else:
        _initialise(run, init)
        if found.standing == Standing.NEW:
            remove_run(folder)
        write_summary(folder, run.card, Progress())


def _initialise(run: Run, init: Checkpoint | None) -> None:
    if init:
        run.model.take_over(init.weights)
        return
    run.model.load_pretrained()
    # Classes are balanced in training, so a classifier starts undecided.
    start = [0.5, 0.5] if run.card.task.is_classifier else run.card.mean_target
    run.model.start_at(torch.tensor(start))


def _fit(
    run: Run, folder: Path, last: Checkpoint | None, init: Checkpoint | None, save_seconds: float
) -> None:
    card, data = run.card, run.data
    counts = ", ".join(f"{count:,} {split}" for split, count in card.photos.items())
    place = f"{run.device.type} in {ranks.count()} processes" if ranks.count() > 1 else run.device
    say(f"Training {card.settings.model} on {place}. Photos: {counts} ({card.protocol}).")
    trained_on = {
        *data.digests(data.rows(["train"], card.task)),
        *(init.trained_on if init else ()),
    }
    warn_of_leaks(folder, data.leaks(data.rows(["val", "test"], card.task), trained_on))
    prepare(run.device)
    run.model.place(run.device)
    with closing(Record(folder, card, data, sorted(trained_on), last, save_seconds)) as record:
        Trainer(run.model, data, record, run.device).train(last.optimizer_state() if last else None)
    warn_of_collapse(card.task, np.array(record.validation_scores))
