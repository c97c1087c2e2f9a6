"""Finds and checks a user's own model."""

import torch
from torch import nn

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError
from foveal.train.models import MODELS
from foveal.train.models.base import Model


def load_model(name: str) -> type[Model]:
    """The class at an import path that the user has supplied, or of an entry point."""
    model: type[Model] = plugins.find("model", name, Model, MODELS)
    columns = getattr(model, "columns", ())
    if not columns or not all(each and isinstance(each, tuple | list) for each in columns):
        raise FovealError(f'{name} needs a tuple for each column, as in columns = (("resized",),).')
    return model


def check_model(name: str, model: Model, outputs: int) -> None:
    """Try a user's model on two blank photos, so that it does not fail after its features."""
    if name in MODELS:
        return
    head = getattr(model, "head", None)
    if not (isinstance(head, nn.Module) and any(isinstance(m, nn.Linear) for m in head.modules())):
        raise FovealError(f"{name} needs a `head` whose last layer is an nn.Linear.")
    if not model.phases():
        raise FovealError(f"{name} needs at least one Phase in the list that `phases` returns.")
    blank = torch.zeros(2, model.input_size, model.input_size, 3, dtype=torch.uint8)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        model.eval()
        features = [model.encode(column, blank) for column in range(len(model.columns))]
        if wrong := [tuple(each.shape) for each in features if each.ndim != 2 or len(each) != 2]:
            raise FovealError(f"{name}.encode must give (N, features). For N=2 it gave {wrong[0]}.")
        try:
            shape = tuple(model([each.float() for each in features]).shape)
        except RuntimeError as error:
            width = sum(each.shape[1] for each in features)
            reason = str(error).partition("\n")[0].rstrip(".")
            raise FovealError(
                f"The head of {name} must take the {width} features of its columns ({reason})."
            ) from None
    if shape != (2, outputs):
        raise FovealError(
            f"The head of {name} must give (N, outputs): (2, {outputs}), not {shape}."
        )
