"""The figures for one method, and paired differences between several."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from foveal.runtime.terminal import say, warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.labels import Floats
from foveal.train.evaluation.results import Results, on_shared_photos
from foveal.train.metrics import (
    ACCURACIES,
    CORRELATIONS,
    HIGHER_IS_BETTER,
    TITLES,
    Metrics,
    as_metrics,
    intervals_of,
    resamples,
)

MIN_GROUPS_TO_COMPARE = 20
TOO_FEW, WITHIN_NOISE = "too few photos to say", "within noise"

Report = dict[str, Any]


def evaluate(results: Results) -> Report:
    """The metrics with their intervals, baseline and slices, as `--json` prints them."""
    return {
        **estimate(results),
        "constant": results.constant(),
        "slices": {
            name: {"n": len(rows), **metrics_of(results.take(rows))}
            for name, rows in results.slices().items()
            if len(rows)
        },
        **_description(results),
    }


def metrics_of(results: Results) -> Metrics:
    """Each metric, as its mean over the repeats."""
    return as_metrics(results.measure(np.ones((len(results.labels), 1)))[:, 0])


def estimate(results: Results, draws: Floats | None = None) -> Report:
    """The metrics, their intervals over photos, and their standard deviations between repeats."""
    repeats = {name: repeat.metrics() for name, repeat in results.repeats.items()}
    values = np.array([list(one.values()) for one in repeats.values()], float)
    sd = values.std(axis=0, ddof=1) if len(repeats) > 1 else values[0] * np.nan
    return {
        "n": len(results.labels),
        **metrics_of(results),
        "intervals": intervals_of(_draws([results])[0] if draws is None else draws),
        "sd": as_metrics(sd),
        "repeats": repeats if len(repeats) > 1 else {},
    }


def _draws(several: Sequence[Results]) -> Floats:
    """(methods, metrics, resamples) values, with every method measured on the same resamples."""
    parts = [
        np.stack([results.measure(weights) for results in several])
        for weights in resamples(several[0].labels.split_keys)
    ]
    return np.concatenate([np.zeros((len(several), len(TITLES), 0)), *parts], axis=2)


def _description(results: Results) -> Report:
    return {
        "model": results.model,
        "protocol": results.protocol,
        "same_scale": results.same_scale,
        "high": results.task.rule if results.task else None,
        "splits": sorted(set(results.labels.splits)),
        "trained_on": None if results.trained_on is None else int(results.trained_on.sum()),
        "also_in_training": results.leaks,
        "missing": results.missing,
        "unmatched": results.unmatched,
    }


def compare(named: Sequence[tuple[str, Results]]) -> Report:
    """Each method on the photos that all of them have, and first minus second for each pair."""
    several = on_shared_photos([results for _, results in named])
    if not all(results.same_scale for results in several):
        several = list(map(_with_correlations, several))
    labels, draws = several[0].labels, _draws(several)
    shared, runs = set(labels.ids), []
    for (name, whole), results, own_draws in zip(named, several, draws, strict=True):
        if left_out := [photo for photo in whole.labels.ids if photo not in shared]:
            say(
                f"Left out {pluralize(len(left_out), 'photo')} of {name}, for which not all the "
                f"others have a prediction in this split: {summarize_names(left_out)}."
            )
        figures = estimate(results, own_draws)
        runs.append({"name": name, **figures, **_description(results), "left_out": left_out})

    pairs, unlike = [], []
    has_enough = len(set(labels.split_keys)) >= MIN_GROUPS_TO_COMPARE
    for a, b in combinations(range(len(runs)), 2):
        metrics = _differences(runs[a], runs[b], draws[a] - draws[b], has_enough)
        if _define_high_differently(several[a], several[b]):
            metrics = {name: row for name, row in metrics.items() if name not in ACCURACIES}
            unlike.append(f"{runs[a]['name']} and {runs[b]['name']}")
        pairs.append({"first": runs[a]["name"], "second": runs[b]["name"], "metrics": metrics})
    if unlike:
        warn(f"{unlike[0]} define high and low differently, so their accuracies are not compared.")
    return {
        "n": len(labels),
        "trained_on": [run["trained_on"] for run in runs],
        **({"metrics": pairs[0]["metrics"]} if len(runs) == 2 else {}),
        "runs": runs,
        "pairs": pairs,
    }


def _with_correlations(results: Results) -> Results:
    """Rank a classifier by its probability of high, or it would share no metric with the others."""
    repeats = {k: replace(v, names=v.names + CORRELATIONS) for k, v in results.repeats.items()}
    return replace(results, repeats=repeats)


def _define_high_differently(first: Results, second: Results) -> bool:
    if not (first.task and second.task):
        return False
    return bool((first.task.is_high(first.labels) != second.task.is_high(second.labels)).any())


def _differences(first: Report, second: Report, draws: Floats, has_enough: bool) -> Report:
    intervals = intervals_of(draws)
    return {
        name: {
            "first": first[name],
            "second": second[name],
            "difference": first[name] - second[name],
            "interval": intervals[name],
            "verdict": _verdict(name, intervals[name] if has_enough else None),
        }
        for name in TITLES
        if first[name] is not None and second[name] is not None
    }


def _verdict(metric: str, interval: tuple[float, float] | None) -> str:
    if interval is None:
        return TOO_FEW
    low, high = interval
    if low <= 0 <= high:
        return WITHIN_NOISE
    return "first is better" if (low > 0) == (metric in HIGHER_IS_BETTER) else "second is better"
