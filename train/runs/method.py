"""Checks the options that change how a model learns, against what its phases use."""

from dataclasses import replace

import torch

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.terminal import warn
from foveal.train.data.augmentation import AUGMENTATIONS
from foveal.train.data.task import Task
from foveal.train.engine.losses import default_loss, get_loss
from foveal.train.models.base import Model
from foveal.train.schedule import PHASE_OPTIONS, PhasePlan
from foveal.train.settings import Settings, option_name


def resolve_method(
    settings: Settings, model: Model, phases: list[PhasePlan], task: Task
) -> Settings:
    """`settings` with the loss and the dropout filled in. An option with no effect is an error."""
    for name in settings.augment:
        check_choice("augmentation", name, AUGMENTATIONS)
    rates = {float(layer.p) for layer in model.dropout_layers()}
    if settings.dropout is None and len(rates) == 1:
        settings = replace(settings, dropout=rates.pop())
    elif settings.dropout and not rates:
        raise FovealError(f"{settings.model} has no dropout layer, so leave --dropout out.")
    elif not rates:
        settings = replace(settings, dropout=None)

    if not any(phase.uses_gradients for phase in phases):
        if settings.loss not in model.head_solvers or settings.warmup_steps:
            option = "--warmup-steps" if settings.loss in model.head_solvers else "--loss"
            raise FovealError(
                f"{settings.model}'s head is fitted by ridge regression, which takes no "
                f"{option}. Leave it out, add --fine-tune, or use --model dinov2."
            )
        return settings
    loss = settings.loss or default_loss(is_classifier=task.is_classifier)
    if loss == "rank" and settings.batch_size < 2:
        raise FovealError("--loss rank compares the photos of a batch. Raise --batch-size.")
    _try_loss(loss, task.outputs)
    return replace(settings, loss=loss)


def warn_of_unused_options(settings: Settings, phases: list[PhasePlan]) -> None:
    """Name the options that the user gave, and that no phase uses."""
    phases = [phase for phase in phases if phase.uses_gradients]
    unused, advice = [], ""
    if not phases:
        unused += [*PHASE_OPTIONS, "max_steps", "batch_size"]
    elif all(phase.frozen for phase in phases):
        unused += ["epochs", "lr"] if settings.head_epochs else ["lr"]
        advice = " Its head takes --head-lr." if settings.lr else ""
    if not any(phase.frozen for phase in phases):
        unused += ["head_epochs", "head_lr"]
    if not any(phase.optimizer == "sgd" for phase in phases):
        unused += ["momentum"]
    if given := [option_name(n) for n in unused if getattr(settings, n) != getattr(Settings, n)]:
        warn(f"{settings.model} ignores {' and '.join(given)}.{advice}")


def _try_loss(name: str, outputs: int) -> None:
    """Run a loss on a small batch, so that a mistake in a user's own shows before training."""
    loss, count = get_loss(name), outputs + 1
    logits = torch.arange(count * outputs).reshape(count, outputs).sin().requires_grad_()
    targets = torch.eye(outputs)[torch.arange(count) % outputs]
    advice = (
        "It must take logits and target probabilities, both (N, outputs), "
        "and return an (N,) tensor that has a gradient."
    )
    with plugins.reporting(f"A trial batch of the loss {name}", advice):
        torch.autograd.grad(loss(logits, targets).sum(), logits)
