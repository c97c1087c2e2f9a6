"""Starts or resumes a run in its folder, training the model's parents first."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from foveal.runtime.devices import CPU, prepare
from foveal.runtime.files import inside, lock_folder, write_if_changed
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.run_files import COPIES, SUMMARY
from foveal.runtime.terminal import say, warn
from foveal.runtime.text import pluralize, printable, summarize_names
from foveal.runtime.weights import Origin
from foveal.shards.store import Store
from foveal.train import distributed
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.checkpoint import Checkpoint, write_summary
from foveal.train.checkpoints.state import TrainState
from foveal.train.engine.saver import CheckpointSaver
from foveal.train.engine.trainer import Trainer
from foveal.train.metrics import TITLES, warn_of_collapse
from foveal.train.models import MODELS
from foveal.train.models.base import Model
from foveal.train.runs.directory import (
    ResumeState,
    RunStatus,
    accept_replacement,
    choose_run_dir,
    remove_run,
)
from foveal.train.runs.method import warn_of_unused_options
from foveal.train.runs.plan import RunPlan
from foveal.train.settings import Settings

MIN_GAIN = 0.01  # A head starts at the constant answer, and can be this much better by luck.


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
    model: Model | None = None,
) -> Card:
    """Train into `folder`, or finish the same run there.

    It starts from `init`, else from its model's parents, which are runs of their own: in the
    folders that `parents` gives, or in subfolders. With `overwrite`, the run that is in `folder`
    stays until this one is finished. A `model` that has `fit_head` lends its loaded backbone, and
    ends with the new weights.
    """
    plan = RunPlan.create(store, settings, device, init, model)
    if parents is None:
        warn_of_unused_options(settings, plan.card.phases)
    with ExitStack() as lock:

        def begin() -> tuple[Path, ResumeState, Card]:
            check_output_folder(folder, SUMMARY)  # Before the lock, which leaves its file there.
            lock.enter_context(lock_folder(folder))
            is_parent = settings.model in (parents or ())
            run_dir, resume = choose_run_dir(folder, plan.card, store, overwrite, is_parent)
            return run_dir, resume, _begin(plan, run_dir, resume)

        # Only rank 0 loads the first weights. DDP copies them to the others as training starts.
        run_dir, (status, last, _), card = distributed.run_on_rank_zero(begin)
        if status != RunStatus.FINISHED:
            if (names := plan.model.parents) and not (init or last):
                dirs = parents or {name: inside(run_dir, name) for name in names}
                for name in names:
                    train(
                        store,
                        replace(settings, model=name),
                        dirs[name],
                        device=device,
                        overwrite=overwrite,
                        save_seconds=save_seconds,
                        parents=dirs,
                    )
                if distributed.is_rank_zero():
                    plan.model.warm_start([Checkpoint.load(dirs[n]).model(CPU) for n in names])
            _fit(replace(plan, card=card), run_dir, last, save_seconds)
        if run_dir != folder:
            distributed.run_on_rank_zero(lambda: accept_replacement(folder))
    return card


def _begin(plan: RunPlan, folder: Path, resume: ResumeState) -> Card:
    """Load the model's first weights, and return the card with their origin filled in."""
    card = resume.longer or plan.card
    if resume.status == RunStatus.FINISHED:
        say(f"{folder} is already finished.")
        return card
    if resume.last:
        say(f"Resuming {folder} from its last checkpoint.")
        before, phase = resume.last.card.phases[-1].epochs, card.phases[-1]
        if before < phase.epochs:
            part = "It" if phase.name == "all" else f"Only its {phase.name} phase"
            say(f"{part} grows, from {before} to {phase.epochs} epochs.")
        resume.last.load_into(plan.model)
        return replace(card, pretrained=resume.last.card.pretrained, recipe=resume.last.card.recipe)
    card = replace(card, pretrained=_init_weights(plan))
    if resume.status == RunStatus.NEW:
        remove_run(folder)
    write_summary(folder, card, TrainState())
    return card


def _init_weights(plan: RunPlan) -> list[Origin]:
    """Load the weights of --init, or else pretrained ones. Return their origins."""
    if init := plan.init:
        plan.model.load_for_new_scale(init.weights)
        return init.card.pretrained
    origins = plan.model.load_pretrained() or []
    # A user's model may load its weights in any way, and need not name their origins.
    is_own = plan.card.settings.model not in MODELS
    plan.model.backbone_is_pretrained = (is_own or bool(origins)) and not plan.model.parents
    # Classes are balanced in training, so a classifier starts undecided.
    start = [0.5, 0.5] if plan.card.task.is_classifier else plan.card.mean_target
    plan.model.init_output_layer(torch.tensor(start))
    return list(dict.fromkeys(origins))


def _fit(plan: RunPlan, folder: Path, last: Checkpoint | None, save_seconds: float) -> None:
    card = plan.card
    counts = ", ".join(f"{count:,} {split}" for split, count in card.photos.items())
    ranks = distributed.world_size()
    place = f"{plan.device.type} in {ranks} processes" if ranks > 1 else plan.device
    say(f"Training {card.settings.model} on {place}. Photos: {counts} ({card.protocol}).")
    _report_pairs(plan)
    _report_copies(plan, folder)
    prepare(plan.device)
    plan.model.to_device(plan.device)
    photos = plan.trained_on(), plan.cleared()
    saver = CheckpointSaver(folder, card, plan.model, *photos, save_seconds)
    trainer = Trainer(saver, plan.data, plan.device, plan.init, last)
    with closing(trainer.logger):
        trainer.train(last.resume["optimizer"] if last and last.resume else None)
    warn_of_collapse(card.task, np.array(trainer.validation_scores))
    _warn_of_no_gain(card, trainer.state)


def _warn_of_no_gain(card: Card, state: TrainState) -> None:
    """Warn if the best checkpoint is no better on validation than a constant answer."""
    if state.best is None or state.constant is None:
        return
    metric = card.task.metric if card.task.is_classifier else "rmse"
    own, constant = state.epochs[state.best].val[metric], state.constant[metric]
    if own is None or constant is None:
        return
    gain = own - constant if card.task.is_classifier else constant - own
    if gain <= MIN_GAIN * constant:
        warn(
            "The model does not beat a constant answer on the "
            f"{pluralize(card.photos['val'], 'validation photo')} ({TITLES[metric]} {own:.3f} "
            f"against {constant:.3f}). Check the labels, or try more photos or another schedule."
        )


def _report_pairs(plan: RunPlan) -> None:
    data, task = plan.data, plan.card.task
    if total := len(data.labels.pairs):
        counts = {s: len(data.labels.take(data.rows([s], task)).pairs) for s in plan.card.photos}
        within = ", ".join(f"{count:,} {split}" for split, count in counts.items())
        left_out = total - sum(counts.values())
        say(f"Pairs: {within}, {left_out:,} left out as their photos are not in one split.")


def _report_copies(plan: RunPlan, folder: Path) -> None:
    """Say which photos were left out as copies, and list them in the run's folder."""
    kinds = {
        "out of training, as copies of validation or test photos": plan.copies,
        "out of validation and test, as --init trained on their copies": plan.seen_by_init,
    }
    lines = []
    for reason, leaks in kinds.items():
        if names := list(leaks.values()):
            heading = f"Left {pluralize(len(names), 'photo')} {reason}"
            say(f"{heading}: {summarize_names(names)}. The run's {COPIES} lists them.")
            lines += [f"{heading}:", *names]
    if lines and distributed.is_rank_zero():
        text = "".join(f"{printable(line)}\n" for line in lines)
        write_if_changed(inside(folder, COPIES), text.encode())
