"""Puts the copies and bursts of a build's photos in one split."""

import warnings

import numpy as np

from foveal.pipeline.building.planning import BuildPlan
from foveal.pipeline.building.sharding import OriginalFiles
from foveal.pipeline.metadata.capture import read_capture
from foveal.runtime.storage import Url, storage
from foveal.runtime.threads import map_ahead
from foveal.shards.copies.shots import FACTS, Capture, facts_of, group_photos
from foveal.shards.splits import with_groups


def group_new_photos(plan: BuildPlan, regroup: bool) -> None:
    """Group the photos that have no group yet or, with `regroup`, all of them.

    This comes last in a build, as only decoded photos can be compared. Capture times are read from
    the original files, so that the store holds no time or serial number.
    """
    store, labels, originals = plan.store, plan.labels, plan.originals
    if not labels or not originals or (all(labels.groups) and not regroup):
        return
    groups = (
        dict.fromkeys(labels.ids) if regroup else dict(zip(labels.ids, labels.groups, strict=True))
    )
    if not (new := [p for shard in store.shards for p in shard.stored_ids() if not groups[p]]):
        return
    reader = store.reader([])
    ids, captures = reader.labels.ids, _captures(originals, new)
    if any(captures.values()):
        captures |= _captures(originals, [photo for photo in ids if photo not in captures])
    rows = map(facts_of, reader.digests, map(originals.files.get, ids), map(captures.get, ids))
    found = group_photos(
        ids, [groups[p] for p in ids], store.signatures(), np.fromiter(rows, FACTS)
    )
    groups.update(zip(ids, found, strict=True))
    store.save(with_groups(labels, list(groups.values()), plan.proportions))


def _captures(originals: OriginalFiles, ids: list[str]) -> dict[str, Capture | None]:
    root, files = originals.root, originals.only(ids).files
    paths = (root / file if isinstance(root, Url) else f"{root}/{file}" for file in files.values())
    threads = storage(root).read_threads
    # The threads each change the filters of warnings, and may restore them in the wrong order.
    with warnings.catch_warnings(action="ignore"):
        return dict(zip(files, map_ahead(read_capture, paths, threads, 4 * threads), strict=True))
