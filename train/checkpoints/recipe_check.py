"""Refuses a store whose views were made in another way than a run's."""

from foveal.runtime.errors import FovealError
from foveal.runtime.storage import storage
from foveal.runtime.terminal import warn
from foveal.runtime.text import command
from foveal.shards.recipe import CLASS, DECODE, FULL, INGEST, Parameters, Recipe
from foveal.shards.shard import Shard
from foveal.shards.store import Store


def check_recipe(recipe: dict[str, Parameters], views: list[str], store: Store) -> None:
    """Raise unless `store` makes `views` as `recipe` does, and name the command that fixes it."""
    if not _decodes_otherwise(recipe, store):
        recipe = with_decoding_of(store, recipe)
    changes = {}
    for stage, stored in store.manifest.recipe.parameters_for(views).items():
        # An empty value is the default, which a recipe may leave out.
        defaults = {k: FULL if (stage, k) == (INGEST, DECODE) else "" for k in stored}
        wanted = (defaults | recipe.get(stage, {})).items()
        if options := [f"--set={stage}.{k}={v}" for k, v in wanted if stored.get(k) != v]:
            changes[stage] = options
    if changes:
        raise FovealError(
            f"{store.folder} was built with another recipe than the run. "
            f"{_how_to_rebuild(store, changes)}"
        )


def check_versions(trained_on: dict[str, int], recipe: Recipe, views: list[str]) -> None:
    """Refuse another version of a user's stage than the run's, and warn of one of Foveal's.

    A user can go back to their earlier code, whereas a release has one version of each stage.
    """
    for name, version in recipe.versions_for(views).items():
        if (earlier := trained_on.get(name, 1)) != version:
            problem = (
                f"The run was trained on version {earlier} of the stage {name}, "
                f"and this is version {version}."
            )
            if CLASS in recipe.stages[name].parameters:
                raise FovealError(f"{problem} Go back to that version, or train again.")
            warn(f"{problem} Its results may differ until it is trained again.")


def check_code(trained_on: dict[str, str], recipe: Recipe, views: list[str]) -> None:
    """Refuse a user's stage that has been edited since it made the run's views."""
    for name, code in recipe.code_for(views).items():
        earlier, supplied = trained_on.get(name, code), recipe.stages[name].supplied_code()
        if earlier != code and not (supplied and earlier in supplied.digests):
            module = recipe.stages[name].parameters[CLASS].partition(":")[0]
            advice = (
                supplied.how_to_accept(earlier)
                if supplied
                else f"If the edit changes no result, add `--plugin {module}` to go on from there."
            )
            raise FovealError(
                f"The stage {name} has other code than the run was trained with, so its results "
                f"may differ. Go back to that code, or train again. {advice}"
            )


def check_init(recipe: dict[str, Parameters], store: Store) -> None:
    """Refuse a store whose digests would hide the training photos of a run with no signatures."""
    if _decodes_otherwise(recipe, store):
        option = f"--set={INGEST}.{DECODE}={_decoding(recipe)}"
        raise FovealError(
            f"{store.folder} decodes large photos in another way than the --init run, so any that "
            f"it trained on cannot be kept out of val and test. "
            f"{_how_to_rebuild(store, {INGEST: [option]})} If it saw none, add --keep-copies."
        )


def with_decoding_of(store: Store, recipe: dict[str, Parameters]) -> dict[str, Parameters]:
    """`recipe`, but decoding large photos as `store` does."""
    own = {k: v for k, v in recipe.get(INGEST, {}).items() if k != DECODE}
    stored = store.manifest.recipe.parameters[INGEST]
    return recipe | {INGEST: own | {k: v for k, v in stored.items() if k == DECODE}}


def _decoding(recipe: dict[str, Parameters]) -> str:
    return recipe.get(INGEST, {}).get(DECODE, FULL)


def _decodes_otherwise(recipe: dict[str, Parameters], store: Store) -> bool:
    """Whether the store's decoding differs from the recipe's, and it has photos that show it."""
    if _decoding(recipe) == _decoding(store.manifest.recipe.parameters):
        return False
    return any(receipt and receipt.large for receipt in map(Shard.ingested, store.shards))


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
