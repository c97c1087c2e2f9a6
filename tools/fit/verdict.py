"""Judges a fit by its cross-validated scores, and puts the result in plain words."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from foveal.runtime.text import pluralize
from foveal.shards.labels import PAIRS_SCALE, Floats, Labels, Rows
from foveal.shards.pairs import Pairs
from foveal.train.builtin import COMBINED, NAMES
from foveal.train.data.task import Mask, Task
from foveal.train.evaluation.bootstrap import MIN_GROUPS_TO_COMPARE, bootstrap, interval_of
from foveal.train.metrics import Figures, Ranked, as_metrics, auc, correlations, pair_accuracy

Report = dict[str, Any]

NO_START = "none"
MIN_GROUPS_TO_JUDGE = 10
# Cross-validated scores share their training photos, so on random labels their SRCC varies this
# many times as much as that of independent ones.
INFLATION = 1.3
Z = 1.96 * INFLATION  # The half-width of a 95% interval, in standard errors.
PAIRS = "pair_accuracy"
CHANCE = {"srcc": 0, "auc": 0.5, PAIRS: 0.5}
WELL = {"srcc": 0.5, "auc": 0.75, PAIRS: 0.75}
MEANINGS = {
    "srcc": "0 is chance, and 1 is exactly your order",
    "auc": "That is how often a good photo scores above a bad one: 0.5 is chance",
    PAIRS: "That is how often the photo that you preferred scores higher: 0.5 is chance",
}
VERDICTS = {
    "too few": (
        f"Too few ratings to judge the model. Rate {MIN_GROUPS_TO_JUDGE} photos or more. "
        "Copies and the frames of a burst count as one."
    ),
    "unclear": "It is not clear yet that the model beats chance. Rate more photos.",
    "some": "The model follows your ratings better than chance. More ratings should improve it.",
    "good": "The model follows your ratings well.",
}
COMPARISONS = {
    "too few": "That is too few photos to say which is better.",
    "unclear": "The difference is within noise.",
    "better": "Your model is better.",
    "worse": "Your model is worse.",
}


def judge(labels: Labels, task: Task, scores: Floats, baseline: Floats, seen: Mask) -> Report:
    """The figures of held-out `scores`, and of `baseline` on the photos that it has not `seen`.

    With both scores and pairs, the kind that labels most photos leads, and the other is in `also`.
    """
    reports, scored = [], np.flatnonzero(labels.has_score)
    if len(scored):
        metric, own = "auc" if task.is_classifier else "srcc", labels.take(scored)
        own = replace(own, pairs=Pairs())
        reports.append(_judge(metric, own, scores[scored], baseline[scored], seen[scored]))
    if labels.pairs:
        place = 0 if 2 * len(scored) < len(labels) else 1
        reports.insert(place, _judge(PAIRS, labels, scores, baseline, seen))
    return reports[0] | ({"also": reports[1]} if reports[1:] else {})


def _judge(metric: str, labels: Labels, scores: Floats, baseline: Floats, seen: Mask) -> Report:
    actual = labels.scores

    def measure(predicted: Floats, rows: Rows) -> Callable[[Floats], Figures]:
        if metric == PAIRS:
            return partial(pair_accuracy, labels.take(rows), predicted[rows])
        if metric == "auc":
            return partial(auc, actual[rows], Ranked(predicted[rows]))
        return partial(correlations, Ranked(actual[rows]), Ranked(predicted[rows]))

    def figure(predicted: Floats, rows: Rows) -> Report:
        weights = np.ones((len(rows), 1))
        value = as_metrics(measure(predicted, rows)(weights))[metric] if len(rows) > 2 else None
        own = labels.take(rows)
        interval = None if value is None else _interval(metric, value, *_evidence(metric, own))
        count = len(own.pairs.decided) if metric == PAIRS else len(own)
        return {"n": count, "value": value, "interval": interval}

    model, unseen = figure(scores, np.arange(len(labels))), np.flatnonzero(~seen)
    verdict = "too few"
    if interval := model["interval"]:
        low = interval[0]
        verdict = "good" if low > WELL[metric] else "some" if low > CHANCE[metric] else "unclear"

    comparison, fair = "too few", labels.take(unseen)
    if _evidence(metric, fair)[0] >= MIN_GROUPS_TO_COMPARE:
        own, other = bootstrap([measure(scores, unseen), measure(baseline, unseen)], fair.draw_keys)
        if gain := interval_of(np.subtract(own[metric], other[metric])):
            centre, margin = np.mean(gain), INFLATION * np.ptp(gain) / 2
            comparison = "unclear" if abs(centre) <= margin else "better" if centre > 0 else "worse"
    return {
        "metric": metric,
        "model": model,
        "verdict": verdict,
        "seen_by_baseline": int(seen.sum()),
        "baseline": figure(baseline, unseen),
        "model_on_same_photos": figure(scores, unseen),
        "comparison": comparison,
    }


def _evidence(metric: str, labels: Labels) -> tuple[int, float]:
    """How many distinct photos or pairs there are, and the trials that vary as much by chance."""
    _, firsts, groups = np.unique(labels.split_keys, return_index=True, return_inverse=True)
    if metric != PAIRS:
        count, good = len(firsts), labels.scores[firsts].sum()
        return count, 3 * good * (count - good) / (count + 1)
    # Copies count as one photo, unless they are compared with each other.
    rows = labels.pairs.decided
    within = groups[rows[:, :1]] == groups[rows[:, 1:]]
    winners, losers = np.unique(np.where(within, rows, firsts[groups[rows]]), axis=0).T
    count, size = len(winners), len(labels)
    net_wins = np.bincount(winners, minlength=size) - np.bincount(losers, minlength=size)
    trials = 3 * count**2 / max(count + int(net_wins @ net_wins), 1)
    return min(count, len({*winners, *losers})), trials


def _interval(metric: str, value: float, count: int, trials: float) -> list[float] | None:
    """A 95% interval, by formula: a bootstrap of a few photos is too narrow."""
    if count < MIN_GROUPS_TO_JUDGE:
        return None
    if metric == "srcc":  # Fisher's. A few photos in perfect order do not prove a perfect model.
        centre = np.arctanh(np.clip(value, 1 / count - 1, 1 - 1 / count))
        low, high = np.tanh(centre + np.array([-Z, Z]) / np.sqrt(count - 3))
    else:  # Wilson's.
        trials = max(trials, 1)
        margin = Z * np.sqrt(value * (1 - value) * trials + Z**2 / 4)
        low, high = (value * trials + Z**2 / 2 + np.array([-margin, margin])) / (trials + Z**2)
    return [float(min(low, value)), float(max(high, value))]


def in_words(report: Report) -> Iterator[str]:
    """The lines that `foveal fit` ends with."""
    yield VERDICTS[report["verdict"]]
    for part in filter(None, [report, report.get("also")]):
        if part["verdict"] != "too few":
            yield from _figures(part, report["init"])
    if report.get("scale") == str(PAIRS_SCALE):
        yield "A photo's score is its chance of being preferred to a typical one of yours, 0 to 1."


def _figures(report: Report, init: str) -> Iterator[str]:
    metric, seen, baseline = report["metric"], report["seen_by_baseline"], report["baseline"]
    title, unit = ("pair accuracy", "pair") if metric == PAIRS else (metric.upper(), "rated photo")
    other = "the built-in model" if init in (COMBINED, NO_START) else "the run that it started from"
    if init in NAMES and init != COMBINED:
        other = f"the built-in {init} model"

    def describe(figure: Report) -> str:
        text, ends = f"{title} {figure['value']:.2f}", figure["interval"]
        return f"{text} (95% interval {ends[0]:.2f} to {ends[1]:.2f})" if ends else text

    count, meaning = pluralize(report["model"]["n"], unit), MEANINGS[metric]
    yield f"  Your model, cross-validated on {count}: {describe(report['model'])}. {meaning}."
    if seen:
        note = "" if init == NO_START else ", so those were cross-validated without it as a start"
        which = "their photos" if metric == PAIRS else "them"
        yield f"  {other.capitalize()} was fitted on {seen:,} of {which}{note}."
    if not baseline["interval"]:
        yield f"  Too few photos are left to give a fair figure for {other}."
        return
    photos, own = "the same photos", report["model_on_same_photos"]
    yours = f", against your model's {own['value']:.2f}" if seen and own["interval"] else ""
    if seen:
        photos = f"the other {baseline['n']:,}"
    comparison = COMPARISONS[report["comparison"]]
    yield f"  {other.capitalize()}, on {photos}: {describe(baseline)}{yours}. {comparison}"
