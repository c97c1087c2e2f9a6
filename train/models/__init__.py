"""The table of models."""

from foveal.runtime.errors import FovealError, check_choice
from foveal.train.models.base import Model
from foveal.train.models.dinov2 import Dinov2
from foveal.train.models.ffven import FfVen, RandomVgg16, SaliencyVgg16, Sdff, VeCnn, Vgg16
from foveal.train.models.multicolumn import DoubleColumn, SingleColumn, TripleColumn
from foveal.train.settings import Settings, option_name

MODELS: dict[str, type[Model]] = {
    "ffven": FfVen,
    "ve-cnn": VeCnn,
    "sdff": Sdff,
    "vgg16": Vgg16,
    "random-vgg16": RandomVgg16,
    "saliency-vgg16": SaliencyVgg16,
    "single-column": SingleColumn,
    "double-column": DoubleColumn,
    "triple-column": TripleColumn,
    "dinov2": Dinov2,
}


def model_class(settings: Settings) -> type[Model]:
    """The model that `settings` names. It refuses an option that it would ignore."""
    check_choice("model", settings.model, MODELS)
    chosen = MODELS[settings.model]
    defaults = {"backbone": chosen.default_backbone, "tap": None, "views": None}
    for option, default in defaults.items():
        if getattr(settings, option) not in (None, default) and option not in chosen.options:
            takers = ", ".join(name for name, model in MODELS.items() if option in model.options)
            raise FovealError(
                f"{settings.model} takes no {option_name(option)}. These do: {takers}."
            )
    return chosen
