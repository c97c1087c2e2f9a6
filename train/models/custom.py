"""Finds and checks a user's own model."""

import torch
from torch import nn

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError, check_choice
from foveal.train.models import MODELS
from foveal.train.models.base import RIDGE, Model
from foveal.train.settings import OPTIMIZERS, Settings


def load_model(name: str) -> type[Model]:
    """The class at an import path that the user has supplied, or of an entry point."""
    model: type[Model] = plugins.find("model", name, Model, MODELS)
    columns = getattr(model, "columns", ())
    if not columns or not all(each and isinstance(each, tuple | list) for each in columns):
        raise FovealError(f'{name} needs a tuple for each column, as in columns = (("resized",),).')
    return model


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
    # Only siglip's head has the layout that a ridge fit fills in.
    is_siglip = any(base.__module__ == f"{__package__}.siglip" for base in type(model).__mro__)
    for phase in phases:
        check_choice("optimizer", phase.optimizer, (*OPTIMIZERS, *[RIDGE] * is_siglip))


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
