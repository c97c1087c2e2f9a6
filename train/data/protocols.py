"""Assigns photos to train, val and test. Each run chooses its protocol, with no rebuild."""

import re

import numpy as np

from foveal.runtime.errors import FovealError, check_choice
from foveal.shards.labels import Labels
from foveal.shards.manifest import Manifest
from foveal.shards.splits import PHOTONET_PROPORTIONS, Proportions, hash_splits, unit_hashes
from foveal.train.settings import Settings

LEFT_OUT = "left out"
PROPORTIONS: dict[str, Proportions] = {
    "ffven": (235_086, 18_987, 1_000),
    "photonet": PHOTONET_PROPORTIONS,
}
PROTOCOLS = ("store", "all", *PROPORTIONS)
FOLD_PROPORTIONS: Proportions = (9, 1, 0)


def apply_protocol(labels: Labels, manifest: Manifest, settings: Settings) -> list[str]:
    """Each photo's split."""
    check_choice("protocol", settings.protocol, PROTOCOLS)
    seed = settings.split_seed
    if settings.fold and settings.protocol != "store":
        raise FovealError("--fold makes splits of its own, so leave out --protocol.")
    if settings.max_variance is not None and not labels.has_votes.any():
        raise FovealError("--max-variance needs histograms of votes, and these labels have none.")
    if settings.fold:
        splits = _fold(labels, settings.fold, seed)
    elif settings.protocol == "store":
        if seed:
            raise FovealError("--split-seed needs --protocol or --fold: stored splits are fixed.")
        splits = labels.splits
    elif settings.protocol == "all":
        splits = ["train"] * len(labels)
    else:
        splits = hash_splits(labels.draw_keys, PROPORTIONS[settings.protocol], seed)

    left_out = np.zeros(len(labels), bool)
    if settings.protocol == "ffven":
        left_out |= labels.scores == 5
    if settings.max_variance is not None:
        squares = (np.array(manifest.scale.ratings) - labels.scores[:, None]) ** 2
        votes = labels.votes
        left_out |= (votes * squares).sum(axis=1) > settings.max_variance * votes.sum(axis=1)
    return np.where(left_out, LEFT_OUT, splits).tolist()


def describe_protocol(settings: Settings, manifest: Manifest, folds: int | None = None) -> str:
    """How the splits were made, in words. With `folds`, it speaks of all of them together."""
    if settings.fold:
        which = f"{folds} folds, pooled" if folds else f"fold {settings.fold}"
        summary = f"{which}, seed {settings.split_seed}"
    elif settings.protocol in PROPORTIONS:
        summary = f"the {settings.protocol} protocol, seed {settings.split_seed}"
    else:
        summary = "every photo trains" if settings.protocol == "all" else manifest.protocol
    if settings.protocol == "ffven":
        summary += ", without means of exactly 5"
    if settings.max_variance is not None:
        summary += f", variance at most {settings.max_variance:g}"
    return summary


def _fold(labels: Labels, fold: str, seed: int) -> list[str]:
    """Splits that test on fold `I/K`, and train and validate on the other folds."""
    match = re.fullmatch(r"(\d+)/(\d+)", fold)
    number, count = map(int, match.groups()) if match else (0, 0)
    if count < 2 or not 1 <= number <= count:
        raise FovealError(f"--fold takes one fold of several, such as 2/5, not {fold!r}.")
    tested = (unit_hashes(labels.draw_keys, f"fold {seed}") * count).astype(int) == number - 1
    others = hash_splits(labels.draw_keys, FOLD_PROPORTIONS, seed)
    return ["test" if test else other for test, other in zip(tested, others, strict=True)]
