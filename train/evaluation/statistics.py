"""The figures for one method, and paired differences between several."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from foveal.runtime.terminal import say, warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.train.evaluation.bootstrap import MIN_GROUPS_TO_COMPARE, Draws, bootstrap, interval_of
from foveal.train.evaluation.results import Results, on_shared_photos
from foveal.train.metrics import ACCURACIES, HIGHER_IS_BETTER, TITLES

# Verdicts that `--json` prints. Programs read them, so they are never reworded.
TOO_FEW, WITHIN_NOISE = "too few photos to say", "within noise"

Report = dict[str, Any]


def evaluate(results: Results) -> Report:
    """The metrics with their intervals, baseline and slices, as `--json` prints them."""
    return {
        **estimate(results),
        "constant": results.constant(),
        "slices": {
            name: {"n": len(rows), **results.take(rows).metrics()}
            for name, rows in results.slices().items()
            if len(rows)
        },
        **_description(results),
    }


def estimate(results: Results, draws: Draws | None = None) -> Report:
    """The metrics, their intervals over photos, and their standard deviations between repeats."""
    if draws is None:
        (draws,) = bootstrap([results.measure], results.labels.draw_keys)
    metrics, repeats, sd = results.metrics(), {}, dict.fromkeys(TITLES)
    if len(results.repeats) > 1:
        repeats = {name: repeat.metrics() for name, repeat in results.repeats.items()}
        for name in (name for name in TITLES if metrics[name] is not None):
            sd[name] = np.array([repeat[name] for repeat in repeats.values()]).std(ddof=1).item()
    intervals = {name: interval_of(draws[name]) for name in TITLES}
    return {
        "n": len(results.labels),
        "n_scored": int(results.labels.has_score.sum()),
        "n_pairs": len(results.labels.pairs.decided),
        **metrics,
        "intervals": intervals,
        "sd": sd,
        "repeats": repeats,
    }


def _description(results: Results) -> Report:
    return {
        "model": results.model,
        "protocol": results.protocol,
        "same_scale": results.same_scale,
        "high": results.task.rule if results.task else None,
        "splits": sorted(set(results.labels.splits)),
        "trained_on": None if results.trained_on is None else int(results.trained_on.sum()),
        "also_in_training": results.leaks,
        "tied_pairs": len(results.labels.pairs) - len(results.labels.pairs.decided),
        "pairs_left_out": results.pairs_touching - len(results.labels.pairs),
        "missing": results.missing,
        "unmatched": results.unmatched,
    }


def compare(named: Sequence[tuple[str, Results]]) -> Report:
    """Each method on the photos that all of them have, and first minus second for each pair."""
    several = on_shared_photos([results for _, results in named])
    if not all(results.same_scale for results in several):
        # Otherwise a classifier would share no metric with the others.
        several = [
            replace(one, repeats={k: v.with_correlations() for k, v in one.repeats.items()})
            for one in several
        ]
    labels = several[0].labels
    draws = bootstrap([results.measure for results in several], labels.draw_keys)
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
    # A metric's evidence is the photos that have its kind of label.
    decided = labels.pairs.decided
    on_pairs = min(len(decided), len(set(labels.draw_units[decided].flat)))
    on_scores = len(set(labels.draw_units[labels.has_score]))
    for a, b in combinations(range(len(runs)), 2):
        names = [name for name in TITLES if None not in (runs[a][name], runs[b][name])]
        if _define_high_differently(several[a], several[b]):
            names = [name for name in names if name not in ACCURACIES]
            unlike.append(f"{runs[a]['name']} and {runs[b]['name']}")
        metrics = {}
        for name in names:
            interval = interval_of(np.subtract(draws[a][name], draws[b][name]))
            evidence = on_pairs if name == "pair_accuracy" else on_scores
            has_enough = evidence >= MIN_GROUPS_TO_COMPARE
            metrics[name] = {
                "first": runs[a][name],
                "second": runs[b][name],
                "difference": runs[a][name] - runs[b][name],
                "interval": interval,
                "verdict": _verdict(name, interval) if interval and has_enough else TOO_FEW,
            }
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


def _define_high_differently(first: Results, second: Results) -> bool:
    if not (first.task and second.task):
        return False
    return bool((first.task.is_high(first.labels) != second.task.is_high(second.labels)).any())


def _verdict(metric: str, interval: list[float]) -> str:
    low, high = interval
    if low <= 0 <= high:
        return WITHIN_NOISE
    return "first is better" if (low > 0) == (metric in HIGHER_IS_BETTER) else "second is better"
