"""Describes a checkpoint from its own content. It builds no model, so it downloads nothing."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foveal.runtime.errors import FovealError
from foveal.runtime.run_files import BEST
from foveal.train.builtin import DESCRIPTIONS, EARLIER, NAMES, terms_of
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.checkpoint import Checkpoint, read_summary
from foveal.train.checkpoints.state import Epoch, TrainState
from foveal.train.models import MODELS
from foveal.train.runs.lookup import load_run

Description = dict[str, Any]


def describe(run: Path) -> Description:
    """What `foveal info --json` prints. A figure that the checkpoint does not record is None."""
    checkpoint = load_run(run)
    card, builtin = checkpoint.card, checkpoint.builtin
    settings, task = card.settings, card.task
    summary = None if builtin else _summary(run, checkpoint)
    state = checkpoint.train_state()
    epoch = state.epochs[-1] if state.epochs else None
    # In version 1, best.pt records no progress, and only its folder knows its epoch.
    is_best = run.is_dir() or run.name == BEST
    if not checkpoint.resume and is_best and summary and summary.best is not None:
        state, epoch = summary, summary.epochs[summary.best]
    if checkpoint.resume and epoch and epoch.step != state.step:
        epoch = None  # last.pt was saved during an epoch.

    own_model = [] if settings.model in MODELS else [settings.model]
    init = settings.init
    start = next((name for name in NAMES if init and load_builtin(name).digest() == init), None)
    earlier = EARLIER.get(str(init))
    return {
        "model": settings.model,
        "builtin": builtin,
        "about": DESCRIPTIONS[builtin] if builtin else None,
        "backbone": settings.backbone,
        "digest": checkpoint.digest(),
        "views": card.views,
        "input_size": settings.input_size,
        "scale": str(task.scale),
        "outputs": task.output_names,
        "is_classifier": task.is_classifier,
        "high": task.rule,
        "needs_code": own_model + card.own_stages,
        "pretrained": [asdict(origin) for origin in card.pretrained],
        "init": f"{earlier} of Foveal 0.2.0" if earlier else start or init,
        # A built-in model's card names only the layout that its photos were read in.
        "dataset": None if builtin else card.dataset,
        "protocol": card.protocol,
        "photos": card.photos,
        "finished": summary.finished if summary else (state.finished or None),
        **_results(epoch, state),
        "heads": {
            name: {"photos": head.card.photos, **_last_results(head.train_state())}
            for name, head in checkpoint.parts.items()
        },
        "settings": asdict(settings),
        "schedule": {name: list(map(asdict, phases)) for name, phases in card.schedule.items()},
        "recipe": card.recipe,
        "environment": card.environment,
        "terms": terms_of(earlier, earlier=True) if earlier else terms_of(builtin or start),
    }


def _summary(run: Path, checkpoint: Checkpoint) -> TrainState | None:
    """The progress in the run.json beside the checkpoint, if that is of the same run."""
    with suppress(OSError, FovealError):
        card, state = read_summary(run if run.is_dir() else run.parent)
        if card == checkpoint.card:
            return state
    return None


def _last_results(state: TrainState) -> Description:
    return _results(state.epochs[-1] if state.epochs else None, state)


def _results(epoch: Epoch | None, state: TrainState) -> Description:
    return {
        "epoch": epoch and {"phase": epoch.phase, "number": epoch.number, "step": epoch.step},
        "validation": epoch.val if epoch and epoch.val_loss is not None else None,
        "cross_validation": epoch and epoch.cross_val,
        "constant": state.constant,
    }
