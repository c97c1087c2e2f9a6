"""The table of models. It imports none of them, so that --help can list them at once."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError
from foveal.train.settings import Settings, option_name

if TYPE_CHECKING:
    from foveal.train.models.base import Model

# A class, or `module:Class` in this folder.
MODELS: dict[str, str | type[Model]] = {
    "ffven": "ffven:FfVen",
    "ve-cnn": "ffven:VeCnn",
    "sdff": "ffven:Sdff",
    "vgg16": "ffven:Vgg16",
    "random-vgg16": "ffven:RandomVgg16",
    "saliency-vgg16": "ffven:SaliencyVgg16",
    "single-column": "multicolumn:SingleColumn",
    "double-column": "multicolumn:DoubleColumn",
    "triple-column": "multicolumn:TripleColumn",
    "siglip": "siglip:Siglip",
    "mobilenet": "mobilenet:Mobilenet",
    "dinov2": "dinov2:Dinov2",
}


def get_model(name: str) -> type[Model]:
    """The class of the model with this name, which may be an entry point or an import path."""
    if entry := MODELS.get(name):
        return resolve_name(f"{__name__}.{entry}") if isinstance(entry, str) else entry
    from foveal.train.models.base import Model  # It imports torch.

    model: type[Model] = plugins.find("model", name, Model, MODELS)
    columns = getattr(model, "columns", ())
    if not columns or not all(each and isinstance(each, tuple | list) for each in columns):
        raise FovealError(f'{name} needs a tuple for each column, as in columns = (("resized",),).')
    return model


def model_class(settings: Settings) -> type[Model]:
    """The class that `settings` names. An option that the model would ignore is an error."""
    chosen = get_model(settings.model)
    defaults = {"backbone": chosen.default_backbone, "tap": None, "views": None, "fine_tune": None}
    for option, default in defaults.items():
        if getattr(settings, option) not in (None, default) and option not in chosen.options:
            supported = ", ".join(name for name in MODELS if option in get_model(name).options)
            raise FovealError(
                f"{settings.model} takes no {option_name(option)}. These do: {supported}."
            )
    return chosen


def fits_head_in_one_step(name: str) -> bool:
    """Whether this is one of Foveal's models with a ridge head, as `foveal fit` needs."""
    return name in MODELS and bool(get_model(name).head_solvers)
