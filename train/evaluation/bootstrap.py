"""Bootstrap intervals for any named figures.

A resample is a weight for each photo, the number of times it was drawn. So many resamples are
measured in one array operation.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from foveal.shards.labels import Floats
from foveal.train.metrics import Figures

RESAMPLES = 1000
MIN_GROUPS, MIN_GROUPS_TO_COMPARE = 5, 20  # For an interval, and for a verdict on a difference.
WEIGHTS_AT_ONCE = 2**17  # Small enough to stay in the processor's cache.

Draws = defaultdict[str, list[float]]  # Each figure's value on every resample.


def bootstrap(measures: Sequence[Callable[[Floats], Figures]], groups: ArrayLike) -> list[Draws]:
    """The draws of each measure. All get the same resamples, so their differences are paired."""
    draws: list[Draws] = [defaultdict(list) for _ in measures]
    for weights in resamples(groups):
        for own, measure in zip(draws, measures, strict=True):
            for name, values in measure(weights).items():
                own[name] += values.tolist()
    return draws


def resamples(groups: ArrayLike) -> Iterator[Floats]:
    """(N, some resamples) weights of photos drawn with replacement. Too few photos give none.

    Photos that share one of `groups` are drawn together, since copies are not separate evidence.
    """
    names, members = np.unique(groups, return_inverse=True)
    if (count := len(names)) < MIN_GROUPS:
        return
    rng, step = np.random.default_rng(0), max(1, WEIGHTS_AT_ONCE // len(members))
    for start in range(0, RESAMPLES, step):
        draws = rng.choice(count, (min(step, RESAMPLES - start), count))
        times = [np.bincount(draw, minlength=count) for draw in draws]
        yield np.stack(times, axis=1, dtype=float)[members]


def interval_of(draws: ArrayLike) -> list[float] | None:
    """The 95% percentile interval of one figure, or None if no resample has it."""
    known = np.extract(np.isfinite(draws), draws)
    return np.percentile(known, [2.5, 97.5]).tolist() if len(known) else None
