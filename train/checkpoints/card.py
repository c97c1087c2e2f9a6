"""A run's card: its settings, task, recipe and schedule, as checkpoints and run.json hold it."""

from dataclasses import dataclass, field
from typing import Any, Self

from foveal.runtime.weights import Origin
from foveal.shards.recipe import CLASS, Parameters, Recipe
from foveal.shards.store import Store
from foveal.train.checkpoints.migration import from_version_1
from foveal.train.checkpoints.recipe_check import check_code, check_recipe, check_versions
from foveal.train.data.task import Task
from foveal.train.schedule import PhasePlan
from foveal.train.settings import Settings


@dataclass(frozen=True)
class Card:
    """A run's description: enough to rebuild its model, make its inputs and read its outputs."""

    settings: Settings  # With every default filled in.
    schedule: dict[str, list[PhasePlan]]  # For each model that the run trains, its parents first.
    pretrained: list[Origin]
    task: Task
    views: list[str]
    recipe: dict[str, Parameters]
    dataset: str
    protocol: str
    photos: dict[str, int]
    mean_target: list[float]
    data_digest: str  # Of the training and validation photos, and their targets.
    environment: dict[str, str]
    # The version of each stage in `recipe`. Earlier checkpoints record none.
    stage_versions: dict[str, int] = field(default_factory=dict)
    own_code: dict[str, str] = field(default_factory=dict)  # A digest of a user's model and loss.
    stage_code: dict[str, str] = field(default_factory=dict)  # From `Recipe.code_for`.

    @classmethod
    def from_dict(cls, fields: dict[str, Any], version: int) -> Self:
        """Parse a stored card of this format version."""
        views = fields["settings"]["views"]
        settings = Settings(**{**fields["settings"], "views": views and tuple(views)})
        task = Task.from_dict(fields["task"])
        if version == 1:
            parsed = from_version_1(settings, task)
        else:
            schedule = fields["schedule"].items()
            parsed = {
                "settings": settings,
                "schedule": {name: [PhasePlan(**p) for p in phases] for name, phases in schedule},
                "pretrained": [Origin(**origin) for origin in fields["pretrained"]],
            }
        return cls(**{**fields, **parsed, "task": task})

    @property
    def phases(self) -> list[PhasePlan]:
        return self.schedule[self.settings.model]

    @property
    def architecture(self) -> dict[str, Any]:
        """The settings that decide which weights the model has."""
        return {key: getattr(self.settings, key) for key in ("model", "backbone", "tap", "views")}

    @property
    def own_stages(self) -> list[str]:
        """The import paths of the user's stages that make its views."""
        return [str(stage[CLASS]) for stage in self.recipe.values() if CLASS in stage]

    def check_fits(self, store: Store) -> None:
        """Refuse a store whose recipe differs from the run's."""
        check_recipe(self.recipe, self.views, store)
        self.check_stages(store.manifest.recipe)

    def check_stages(self, recipe: Recipe) -> None:
        """Refuse a user's stage whose version or code differs from the run's."""
        check_versions(self.stage_versions, recipe, self.views)
        check_code(self.stage_code, recipe, self.views)
