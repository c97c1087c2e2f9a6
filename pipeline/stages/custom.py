"""Finds and checks the class of a user's own stage."""

import re
from dataclasses import fields

from foveal.pipeline.stages import STAGES
from foveal.pipeline.stages.base import Stage, require
from foveal.runtime import plugins
from foveal.shards.recipe import STAGE_NAME, ViewSpec

LABEL_NAMES = ("id", "split", "votes", "score")  # A sample holds these beside its views.
TAKEN_NAMES = (*STAGES, "features")  # Folders of a store.


def load_stage(path: str) -> type[Stage]:
    """The class at an import path that the user has supplied, or of an entry point."""
    stage: type[Stage] = plugins.find("stage", path, Stage, STAGES)
    for attribute in "reads", "writes":
        views = getattr(stage, attribute, None)
        require(
            isinstance(views, tuple | list) and bool(views) and len(set(views)) == len(views),
            f'{path} needs a tuple of distinct views, as in {attribute} = ("name",).',
        )
    for view in stage.writes:
        require(
            bool(re.fullmatch(r"[a-z][a-z0-9_-]*", str(view))) and view not in LABEL_NAMES,
            f"{path} cannot name a view {view!r}. Use lower-case letters, digits and _, and "
            f"none of {', '.join(LABEL_NAMES)}.",
        )
    specs = stage.specs if isinstance(stage.specs, tuple | list) else [None]
    require(
        len(specs) in (0, len(stage.writes)) and all(isinstance(s, ViewSpec) for s in specs),
        f"{path} needs `specs` to be a tuple with one ViewSpec for each view that it writes.",
    )
    for field in fields(stage):
        require(
            type(field.default) in (int, float, str),
            f"The parameter {field.name} of {path} needs a default that is an int, float or str.",
        )
    return stage


def import_path(stage: type[Stage]) -> str:
    return f"{stage.__module__}:{stage.__name__}"


def default_name(stage: type[Stage]) -> str:
    """The class's name in the style of the other stages: `EdgeMap` is `edge-map`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_", "-", stage.__name__).lower()


def check_name(name: str, path: str) -> None:
    require(
        bool(STAGE_NAME.fullmatch(name)) and name not in TAKEN_NAMES,
        f"The stage {path} cannot be named {name!r}, which is taken or has other characters than "
        "letters, digits and -. Rename it.",
    )
