"""Refuses a store whose ratings are on another scale than a run's."""

from foveal.runtime.errors import FovealError
from foveal.shards.labels import Scale
from foveal.shards.store import Store


def check_scale(run_scale: Scale, store: Store) -> None:
    scale = store.manifest.scale
    if scale != run_scale:
        hint = ""
        if scale.kind == run_scale.kind == "score":
            span = f"{run_scale.ratings[0]:g}-{run_scale.ratings[-1]:g}"
            hint = f" If the scales are the same, build again with --scale={span}."
        raise FovealError(
            f"The run was trained on {run_scale}, and {store.folder} has {scale}.{hint}"
        )
