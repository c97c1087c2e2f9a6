"""Tries a user's own model before it trains."""

import torch
from torch import nn

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError, check_choice
from foveal.train.models import MODELS
from foveal.train.models.base import Model
from foveal.train.schedule import RIDGE
from foveal.train.settings import OPTIMIZERS, Settings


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
