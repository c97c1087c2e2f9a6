"""The stages with their parameters, as users and manifests give them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from itertools import chain
from pkgutil import resolve_name
from typing import Any, Self

from foveal.pipeline.stages import STAGES
from foveal.pipeline.stages.base import MAX_SIZE, MIN_SIZE, SizedStage, Stage, require
from foveal.pipeline.stages.custom import check_name, import_path, load_stage
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.plugins import identity, not_supplied
from foveal.shards.recipe import CLASS, FILE, INGEST, PHOTO, Parameters, Recipe, StageSpec

Overrides = Mapping[str, Parameters]  # Parameters by stage.

# A recipe records any other parameter only when it differs from its default. So a new one, whose
# default must keep the stage's output as it was, makes no store stale.
ALWAYS_RECORDED = {
    INGEST: ("working_size",),
    "random-crops": ("seed", "distance"),
    "interest": ("layer", "weights"),
    "enhance": ("neighbours", "brightness"),
}
TYPE_NAMES = {int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Stages:
    """Every stage, with its parameters set."""

    ingest: Ingest
    later: dict[str, Stage]
    specs: Mapping[str, StageSpec]
    absent: Mapping[str, StageSpec]  # A store's own stages whose code the user has not supplied.

    @classmethod
    def configure(cls, *layers: Overrides, absent: Mapping[str, StageSpec] | None = None) -> Self:
        """Start from each stage's defaults, and apply each layer of parameters in turn.

        A layer adds a stage of the user's by giving its import path as the parameter `class`.
        """
        absent = absent or {}
        classes: dict[str, Any] = {name: _built_in(name) for name in STAGES}
        chosen: dict[str, Parameters] = defaultdict(dict)
        for layer in layers:
            for name, parameters in layer.items():
                if CLASS in parameters:
                    check_name(name, parameters[CLASS])
                    classes[name] = load_stage(str(parameters[CLASS]))
                check_choice("stage", name, classes)
                for field in parameters.keys() - {CLASS}:
                    chosen[name][field] = _convert(name, classes[name], field, parameters[field])
        later = {name: stage(**chosen[name]) for name, stage in classes.items()}
        ingest = later.pop(INGEST)

        specs = {INGEST: StageSpec(_recorded_parameters(INGEST, ingest), [], {PHOTO: FILE})}
        for name in _sorted_by_need({**later, **absent}):
            if name in absent:
                specs[name] = absent[name]
                continue
            stage = later.pop(name)
            later[name] = stage = stage.reading(map(Recipe(specs).view, stage.reads))
            _check(name, stage, ingest)
            parameters = _recorded_parameters(name, stage)
            code = identity("stage", parameters[CLASS]).digest if CLASS in parameters else ""
            specs[name] = StageSpec(parameters, list(stage.reads), stage.views, stage.version, code)
        return cls(ingest, later, specs, absent)

    @property
    def recipe(self) -> Recipe:
        """What a manifest records of the stages."""
        return Recipe(dict(self.specs))

    def among(self, names: Iterable[str]) -> dict[str, Stage]:
        """The named stages that come after ingest, in running order."""
        names = set(names)
        return {name: stage for name, stage in self.later.items() if name in names}

    def needed_for(self, views: Iterable[str] | None) -> list[str]:
        """The stages behind these views. None means every view whose stage is not absent."""
        every = (view for stage in self.later.values() for view in stage.writes)
        return self.recipe.needed_for(every if views is None else views)

    def name_of(self, stage: str) -> str:
        """The name of a stage that is given by its name or by its import path."""
        if ":" in stage:
            own = load_stage(stage)
            return next(name for name, each in self.later.items() if type(each) is own)
        check_choice("stage", stage, self.specs)
        if stage in self.absent:
            raise not_supplied("stage", self.absent[stage].parameters[CLASS])
        return stage


def in_running_order(*stage_lists: list[str]) -> list[str]:
    """The stages that are in any of the lists: Foveal's in running order, then the user's."""
    names = dict.fromkeys(chain(*stage_lists))
    return [name for name in STAGES | names if name in names]


def _built_in(name: str) -> Any:
    entry = STAGES[name]
    return resolve_name(f"{__package__}.{entry}") if isinstance(entry, str) else entry


def _sorted_by_need(stages: dict[str, Stage | StageSpec]) -> list[str]:
    """The stages' names, in the given order except that each follows those that it reads."""
    writers = {PHOTO: INGEST}
    for name, stage in stages.items():
        for view in stage.writes:
            if (first := writers.setdefault(view, name)) != name:
                raise FovealError(f"Stages {first} and {name} both write {view}. Rename one view.")
    needs: dict[str, set[str]] = {}
    for name, stage in stages.items():
        for view in stage.reads:
            check_choice(f"{name} input", view, writers)
        needs[name] = {writers[view] for view in stage.reads} - {INGEST}
    order: list[str] = []
    while waiting := [name for name in stages if name not in order]:
        ready = [name for name in waiting if needs[name].issubset(order)]
        require(bool(ready), f"These stages wait for their own views: {', '.join(waiting)}.")
        order.append(ready[0])
    return order


def _check(name: str, stage: Stage, ingest: Ingest) -> None:
    """Refuse a size that is out of range, and a view that a store cannot hold."""
    if isinstance(stage, SizedStage):
        require(
            MIN_SIZE <= stage.size <= MAX_SIZE, f"{name}.size must be {MIN_SIZE} to {MAX_SIZE}."
        )
        require(
            stage.size <= ingest.working_size,
            f"{name}.size is {stage.size}, and photos are kept at {ingest.working_size} px. Lower "
            f"it, or add --set ingest.working_size={stage.size} to `pipeline build-shards`.",
        )
    for view, spec in stage.views.items():
        if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", str(spec.dtype)):
            raise FovealError(f"A store cannot hold view {view} as {spec.dtype}.")
        channels = {"image": (3,), "map": ()}.get(spec.kind)
        is_picture = (tuple(spec.shape[2:]), spec.dtype) == (channels, "uint8")
        require(
            spec.kind == "array" or (is_picture and len(spec.shape) > 1),
            f'View {view} must be of the kind "array", a uint8 "image" (H, W, 3) or a uint8 '
            '"map" (H, W).',
        )


def _recorded_parameters(name: str, stage: Ingest | Stage) -> Parameters:
    """The parameters that decide whether a stage's tars are fresh."""
    if isinstance(stage, Stage) and name not in STAGES:  # A user may edit any default.
        values = {
            k: _convert(name, stage, k, v) if v != "" else v for k, v in asdict(stage).items()
        }
        return {CLASS: import_path(type(stage)), **values}
    return {
        field.name: getattr(stage, field.name)
        for field in fields(stage)
        if field.name in ALWAYS_RECORDED.get(name, ())
        or getattr(stage, field.name) != field.default
    }


def _convert(name: str, stage: Any, field: str, value: object) -> object:
    """Give a value its parameter's type. Empty text means the default."""
    declared = {each.name: each for each in fields(stage)}
    if not declared:
        raise FovealError(f"Stage {name} has no parameters, so {field!r} cannot be set.")
    check_choice(f"{name} parameter", field, declared)
    default = declared[field].default
    kind: Any = float if declared[field].type in (float, "float") else type(default)
    try:
        return default if value == "" else kind(value)
    except (TypeError, ValueError):
        raise FovealError(f"{name}.{field} must be {TYPE_NAMES[kind]}, not {value!r}.") from None
