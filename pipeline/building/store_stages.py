"""Decides which stages a store has, and protects the views of those whose code is absent."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

from foveal.pipeline.building.job import Job
from foveal.pipeline.stages import STAGES
from foveal.pipeline.stages.base import Stage
from foveal.pipeline.stages.config import Overrides, Stages
from foveal.pipeline.stages.custom import default_name, import_path, load_stage
from foveal.pipeline.stages.ingest import NEW_RECIPE
from foveal.runtime import plugins
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import say
from foveal.shards.recipe import CLASS, INGEST, StageSpec
from foveal.shards.store import Store


def configure_stages(store: Store | None, settings: Overrides, asked: Iterable[str] = ()) -> Stages:
    """A parameter comes from `settings`, or else from the store, or else it has its default.

    The user's own stages are those of the store, those that the user has supplied, and the entry
    points that `settings` names, or that `asked` names by stage or by view.
    """
    stored = store.manifest.recipe.stages if store else {}
    paths = {name: s.parameters[CLASS] for name, s in stored.items() if CLASS in s.parameters}
    if store and (unknown := [name for name in stored if name not in STAGES | paths]):
        raise FovealError(
            f"{store.folder} has a stage {unknown[0]!r} that this Foveal lacks. "
            "Build it with the version of Foveal that made it."
        )
    paths |= {name: given[CLASS] for name, given in settings.items() if CLASS in given}
    paths |= _supplied_stages(known=list(paths.values()))
    classes: dict[str, type[Stage]] = {}
    absent: dict[str, StageSpec] = {}
    for name, path in paths.items():
        try:
            classes[name] = load_stage(path)
        except plugins.NotSupplied:
            if name in settings:
                raise
            absent[name] = stored[name]
    _add_entry_points(classes, absent, {*settings, *(name for name in asked if ":" not in name)})

    remembered = {name: spec.parameters for name, spec in stored.items() if name in STAGES}
    for name, stage in classes.items():
        # Since the last build, the user may have removed a parameter.
        earlier = stored[name].parameters if name in stored else {}
        kept = {field.name: earlier[field.name] for field in fields(stage) if field.name in earlier}
        remembered[name] = {CLASS: import_path(stage), **kept}
    stages = Stages.configure({} if store else NEW_RECIPE, remembered, settings, absent=absent)
    own = {
        name: _after(stored[name], stages.specs[name], name) for name in stored if name in classes
    }
    return replace(stages, specs={**stages.specs, **own})


def check_absent_stages(
    stages: Stages, before: Store | None, after: Store, wanted: list[str], jobs: Sequence[Job]
) -> None:
    """Refuse a plan that needs an absent stage, or would leave its views stale or incomplete."""
    may_change_photos = any(INGEST in job.unfinished for job in jobs)
    for name, spec in stages.absent.items():
        assert before  # Only a store can name an absent stage.
        needs_code = plugins.not_supplied("stage", spec.parameters[CLASS])
        if name in wanted and any(shard.unfinished([name]) for shard in after.shards):
            raise needs_code
        has_changed = before.manifest.recipe.digests[name] != after.manifest.recipe.digests[name]
        if (may_change_photos or has_changed) and any(s.receipt(name) for s in before.shards):
            raise FovealError(
                f"The store's {', '.join(spec.writes)} would have to be made again. {needs_code} "
                f"Or give that up, by deleting the folder {after.folder / name}."
            )


def _after(stored: StageSpec, spec: StageSpec, name: str) -> StageSpec:
    """The spec of a user's stage that takes the place of the `stored` one. An edit is counted."""
    if not replace(spec, code=stored.code).is_edited():
        return replace(spec, code=stored.code or spec.code, edits=stored.edits)
    say(f"The code of the stage {name} has been edited, so its tars are stale.")
    return replace(spec, edits=stored.edits + 1)


def _supplied_stages(known: list[str]) -> dict[str, str]:
    """The import path of each stage that the user has supplied and is not `known`, by name."""
    paths: dict[str, str] = {}
    for stage in map(load_stage, plugins.supplied_classes(Stage)):
        name, path = default_name(stage), import_path(stage)
        if path not in known and paths.setdefault(name, path) != path:
            raise FovealError(f"{paths[name]} and {path} are both named {name}. Rename one.")
    return paths


def _add_entry_points(
    classes: dict[str, type[Stage]], absent: dict[str, StageSpec], asked: set[str]
) -> None:
    """Add the installed stages that have or write a name that is asked for, or that one reads."""
    others = {**Stages.configure().specs, **absent}
    views = {view for spec in others.values() for view in spec.writes}
    while True:
        views.update(*(stage.writes for stage in classes.values()))
        needed = asked.union(*(stage.reads for stage in classes.values()))
        unknown = needed - views - {*others, *classes}
        installed = plugins.entry_points("stage").keys() - classes.keys() if unknown else set()
        named = installed & unknown
        found = named or {name for name in installed if unknown & {*load_stage(name).writes}}
        if not found:
            return
        classes |= {name: load_stage(name) for name in sorted(found)}
