"""Reads a version 1 card, which stored null for each choice that was left to a default.

The tables hold the defaults of version 1. They must not follow the models' own.
"""

from dataclasses import replace
from typing import Any

from foveal.train.data.task import Task
from foveal.train.models.timm_model import full_name
from foveal.train.schedule import PhasePlan, resolve_schedule, with_options
from foveal.train.settings import Settings

TAPS = {"ffven": 3, "sdff": 3}
DINOV2 = "vit_small_patch14_dinov2.lvd142m"
CHAINS = {
    "single-column": (),
    "double-column": ("single-column",),
    "triple-column": ("single-column", "double-column"),
}
# Name, epochs, optimizer, rate, weight decay, whether the trunks are frozen, whether it anneals.
VGG_PHASES = [PhasePlan("all", 10, "sgd", 1e-3, 2e-4, False, False)]
SCRATCH_PHASES = [PhasePlan("all", 20, "adamw", 2e-5, 0, False, False)]
COLUMN_PHASES = [
    PhasePlan("head", 20, "adamw", 1e-3, 0, True, False),
    PhasePlan("fine-tune", 5, "adamw", 1e-5, 0, False, False),
]
DINOV2_PHASES = [
    PhasePlan("head", 20, "adamw", 3e-4, 0.05, True, True),
    PhasePlan("fine-tune", 3, "adamw", 1e-5, 0.05, False, True),
]


def from_version_1(settings: Settings, task: Task) -> dict[str, Any]:
    """The fields of a version 2 card that version 1 lacks or left unresolved."""
    model, backbone, views = settings.model, settings.backbone, None
    if model == "dinov2":
        backbone = (backbone or DINOV2).removeprefix("timm/")
        backbone = backbone if "." in backbone else full_name(backbone)
        views = settings.views or ("resized",)
    backbone = backbone or ("vgg19" if model in CHAINS else "vgg16")
    chain = (*(() if settings.init else CHAINS.get(model, ())), model)
    schedule = {name: with_options(_phases(name, backbone), settings) for name in chain}
    settings = replace(
        settings, backbone=backbone, views=views, tap=settings.tap or TAPS.get(model)
    )
    settings = replace(settings, loss="cross-entropy" if task.is_classifier else "emd", dropout=0.0)
    return {
        "settings": task.resolve(resolve_schedule(settings, schedule[model])),
        "schedule": schedule,
        "pretrained": [],  # Version 1 did not record them.
    }


def _phases(model: str, backbone: str) -> list[PhasePlan]:
    """A model's default phases in version 1."""
    if (model, backbone) == ("single-column", "alexnet"):
        return SCRATCH_PHASES
    if model in CHAINS:
        return COLUMN_PHASES
    return DINOV2_PHASES if model == "dinov2" else VGG_PHASES
