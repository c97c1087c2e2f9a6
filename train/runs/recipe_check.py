"""Refuses a store whose views were made in another way than a run's."""

from foveal.runtime.errors import FovealError
from foveal.runtime.storage import storage
from foveal.runtime.text import command
from foveal.shards.recipe import INGEST, Parameters
from foveal.shards.store import Store


def check_recipe(recipe: dict[str, Parameters], views: list[str], store: Store) -> None:
    """Raise unless `store` makes `views` as `recipe` does, and name the command that fixes it."""
    changes = {}
    for stage, stored in store.manifest.recipe.parameters_for(views).items():
        # An empty value is the default, which a recipe may leave out.
        wanted = (dict.fromkeys(stored, "") | recipe.get(stage, {})).items()
        if options := [f"--set={stage}.{k}={v}" for k, v in wanted if stored.get(k) != v]:
            changes[stage] = options
    if changes:
        raise FovealError(
            f"{store.folder} was built with another recipe than the run. "
            f"{_how_to_rebuild(store, changes)}"
        )


def _how_to_rebuild(store: Store, changes: dict[str, list[str]]) -> str:
    """Advice on making the store match. `changes` holds the --set options of each stage."""
    is_remote = not storage(store.folder).local
    # run-stage can neither read the original photos nor write to object storage.
    if INGEST in changes or is_remote:
        options = command(*(option for options in changes.values() for option in options))
        upload = ", and upload the store again" if is_remote else ""
        return f"Run its pipeline build-shards command again with {options} added{upload}."
    commands = (
        command("pipeline", "run-stage", stage, "--shards", store.folder, *options)
        for stage, options in changes.items()
    )
    return f"Update it with `{' && '.join(commands)}`."
