"""Checks every byte of a store against its receipts."""

from foveal.runtime.files import exclusive
from foveal.runtime.terminal import progress
from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.receipts import read_index
from foveal.shards.shard import Shard
from foveal.shards.store import Store
from foveal.shards.tars import file_checksum


def verify(store: Store) -> tuple[int, dict[str, str]]:
    """Count the tars, and say what is wrong with each bad one.

    No receipt vouches for a bad tar afterwards, so the next build makes it again.
    """
    store.labels()
    tars = [(shard, stage) for stage in store.manifest.requested for shard in store.shards]
    threads = min(8, core_count())
    suspects = []
    with progress("Verifying", len(tars)) as advance:
        for tar, problem in zip(
            tars, map_ahead(lambda tar: _problem(*tar), tars, threads, threads), strict=True
        ):
            if problem:
                suspects.append(tar)
            advance(1)

    problems = {}
    if suspects:  # Only now is the lock needed, so a sound store can be read-only.
        with exclusive(store.folder):
            for shard, stage in suspects:
                if problem := _problem(shard, stage):
                    problems[str(shard.tar_path(stage))] = problem
                    shard.condemn(stage)
    return len(tars), problems


def _problem(shard: Shard, stage: str) -> str | None:
    tar, receipt = shard.tar_path(stage), shard.receipt(stage)
    if not tar.is_file():
        return "missing"
    if receipt is None or read_index(shard.receipt_path(stage), receipt) is None:
        return "no valid receipt"
    if tar.stat().st_size < receipt.size:
        return "cut short"
    if tar.stat().st_size > receipt.size or file_checksum(tar) != receipt.checksum:
        return "altered"
    return None
