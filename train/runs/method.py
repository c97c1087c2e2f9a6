"""Checks before training: of the options for how a model learns, and of a user's model or loss."""

from dataclasses import replace

import torch
from torch import nn

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.terminal import warn
from foveal.train.data.augmentation import AUGMENTATIONS
from foveal.train.data.task import Task
from foveal.train.engine.losses import LOSSES, default_loss, get_loss
from foveal.train.models import MODELS
from foveal.train.models.base import Model
from foveal.train.schedule import PHASE_OPTIONS, RIDGE, PhasePlan
from foveal.train.settings import OPTIMIZERS, Settings, option_name


def resolve_method(
    settings: Settings, model: Model, phases: list[PhasePlan], task: Task, *, has_pairs: bool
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
    if task.scale.kind == "pairs" and loss != default_loss(is_classifier=True):
        raise FovealError("Pairs train with the Bradley-Terry loss, so leave --loss out.")
    if has_pairs and loss not in LOSSES:
        raise FovealError(f"{loss} would be given photos with no score. Leave out --loss or pairs.")
    if has_pairs and settings.batch_size % 2:
        raise FovealError("A batch holds both photos of its pairs. Give an even --batch-size.")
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


def new_model(model_type: type[Model], settings: Settings, outputs: int) -> Model:
    """An untrained model. A user's own is tried first, so that it does not fail after long work."""
    if (name := settings.model) in MODELS:
        return model_type(settings, outputs)
    with plugins.reporting(f"A trial of the model {name}"):
        model = model_type(settings, outputs)
        _check_parts(name, model)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            _check_logits(name, model.eval(), outputs)
    return model


def _check_parts(name: str, model: Model) -> None:
    head = getattr(model, "head", None)
    if not (isinstance(head, nn.Module) and any(isinstance(m, nn.Linear) for m in head.modules())):
        raise FovealError(f"{name} needs a `head` whose last layer is an nn.Linear.")
    for part, _ in model.named_children():
        if hasattr(Model, part):
            raise FovealError(f"{name} has a module `{part}`, a name that Model uses. Rename it.")
    if not (phases := model.phases()):
        raise FovealError(f"{name} needs at least one Phase in the list that `phases` returns.")
    optimizers = (*OPTIMIZERS, RIDGE) if model.head_solvers else OPTIMIZERS
    for phase in phases:
        check_choice("optimizer", phase.optimizer, optimizers)


def _check_logits(name: str, model: Model, outputs: int) -> None:
    """Run the model on two blank photos."""
    blank = torch.zeros(2, model.input_size, model.input_size, 3, dtype=torch.uint8)
    features = [model.encode(column, blank) for column in range(len(model.columns))]
    if wrong := [tuple(each.shape) for each in features if each.ndim != 2 or len(each) != 2]:
        raise FovealError(f"{name}.encode must give (N, features). For N=2 it gave {wrong[0]}.")
    width = sum(each.shape[1] for each in features)
    with plugins.reporting(f"The head of {name}", f"It must take the {width} features, joined."):
        logits = model([each.float() for each in features])
    if (shape := tuple(logits.shape)) != (2, outputs):
        raise FovealError(
            f"The head of {name} must give (N, outputs): (2, {outputs}), not {shape}."
        )
    if (logits >= 0).all() and torch.allclose(logits.sum(dim=1), torch.ones(2)):
        raise FovealError(f"The head of {name} must give logits, so leave out its softmax.")
