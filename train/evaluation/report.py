"""Prints evaluations and comparisons as tables."""

from collections.abc import Iterator, Sequence

from foveal.runtime.terminal import show, show_table
from foveal.runtime.text import pluralize
from foveal.train.evaluation import markup
from foveal.train.evaluation.markup import figure, number, span
from foveal.train.evaluation.statistics import TOO_FEW, WITHIN_NOISE, Report
from foveal.train.metrics import TITLES

# A comparison shows the first few of these that apply, since all would not fit a page.
HEADLINE = ("pair_accuracy", "srcc", "lcc", "mae", "accuracy", "balanced_accuracy")
HEADLINE_COUNT = 4
REAL_MARK = " *"


def show_evaluation(result: Report) -> None:
    """Print the result of `statistics.evaluate`."""
    seen = "" if (count := result["trained_on"]) is None else f", of which it trained on {count:,}"
    photos = f"{pluralize(result['n'], 'photo')} ({', '.join(result['splits'])})"
    show(f"{result['model']} on {photos}{seen}.")
    if missing := result["missing"]:
        show(f"It has no prediction for {pluralize(len(missing), 'more photo')}.")
    for note in _pair_notes(result):
        show(note)
    high = f"High is {result['high']}."
    if not result["same_scale"]:
        high = f"It predicts on another scale than the labels, so only {_of_order(result)} apply."
    show(f"{high} Splits: {result['protocol']}.")
    if repeats := result["repeats"]:
        show(f"Each value is the mean of {len(repeats)} runs, ± their standard deviation.")
    names = [name for name in TITLES if result[name] is not None]
    intervals, constant, sd = result["intervals"], result["constant"], result["sd"]
    rows = (
        [TITLES[n], figure(result[n], sd[n], None), span(intervals[n]), number(constant[n])]
        for n in names
    )
    show_table(["metric", "value", "95% interval", "constant answer"], rows)
    if not names:
        show("No correlation can be measured, as the predictions or the labels are all the same.")
    elif not any(intervals.values()):
        show("Too few distinct photos for intervals. Try --split val,test, or rate more photos.")
    if slices := result["slices"]:
        show("")
        counts = ["Photos", *(part["n"] for part in slices.values())]
        rows = ([TITLES[n], *(number(part[n]) for part in slices.values())] for n in names)
        show_table(["mean score", *slices], [counts, *rows])


def show_comparison(result: Report, form: str, metrics: Sequence[str] | None = None) -> None:
    """Print the result of `statistics.compare` as "text", "markdown" or "latex"."""
    runs = result["runs"]
    if not metrics:
        metrics = [n for n in HEADLINE if any(run[n] is not None for run in runs)][:HEADLINE_COUNT]
    header = ["Method", *(TITLES[name] for name in metrics)]
    values = [
        [run["name"], *(figure(run[n], run["sd"][n], run["intervals"][n]) for n in metrics)]
        for run in runs
    ]
    differences = [
        [
            f"{pair['second']} minus {pair['first']}",
            *(_gain(pair["metrics"].get(name)) for name in metrics),
        ]
        for pair in result["pairs"][: len(runs) - 1]
    ]
    notes = list(_notes(result))
    if form == "latex":
        print(markup.latex_table(header, values, differences), end="")
        for note in notes:
            show(f"% {note}")
    elif form == "markdown":
        rows = [list(map(markup.escape_markdown, row)) for row in values + differences]
        print(markup.markdown_table(header, rows))
        print(markup.escape_markdown(" ".join(notes)))
    else:
        show_table(header, values + differences)
        for note in "", *notes:
            show(note)


def _gain(row: Report | None) -> str:
    """Second minus first, so that each method is measured against the first one."""
    if not row:
        return "-"
    interval = row["interval"] and [-edge for edge in reversed(row["interval"])]
    is_real = row["verdict"] not in (TOO_FEW, WITHIN_NOISE)
    return figure(-row["difference"], None, interval) + (REAL_MARK if is_real else "")


def _of_order(result: Report) -> str:
    return "LCC, SRCC and pair accuracy" if result["n_pairs"] else "LCC and SRCC"


def _pair_notes(result: Report) -> Iterator[str]:
    count, tied, left_out = (result[key] for key in ("n_pairs", "tied_pairs", "pairs_left_out"))
    if count or tied or left_out:
        yield (
            f"Pair accuracy is over {pluralize(count, 'pair')}. Left out: {pluralize(tied, 'tie')}"
            f", and {pluralize(left_out, 'pair')} across folds or with a photo not among these."
        )
    if 0 < (scored := result["n_scored"]) < result["n"]:
        yield f"The other metrics are over the {pluralize(scored, 'photo')} with a score."


def _notes(result: Report) -> Iterator[str]:
    runs = result["runs"]
    yield f"On the same {pluralize(result['n'], 'photo')}, with 95% intervals over photos."
    yield from _pair_notes(runs[0])
    verdicts = {row["verdict"] for pair in result["pairs"] for row in pair["metrics"].values()}
    if verdicts == {TOO_FEW}:
        yield "There are too few photos to say whether a difference is real."
    elif verdicts:
        yield (
            f"A difference marked{REAL_MARK} has an interval that leaves out zero, and the others "
            "are within noise. That ignores variation between seeds."
        )
    if any(run["repeats"] for run in runs):
        yield "A value with ± is the mean of several runs, with their standard deviation."
    for run in runs:
        if run["trained_on"]:
            yield f"{run['name']} trained on {run['trained_on']:,} of these photos."
        if not run["same_scale"]:
            yield f"{run['name']} predicts on another scale, so only {_of_order(run)} apply."
        if run["missing"]:
            yield f"{run['name']} has no prediction for {pluralize(len(run['missing']), 'photo')}."
    if len(rules := {run["high"] for run in runs if run["high"]}) > 1:
        yield f"The methods differ in what is high: {', or '.join(sorted(rules))}."
