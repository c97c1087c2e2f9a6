"""Reads a user's own labels, and works out their scale."""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from foveal.pipeline.datasets.rows import MEAN, LabelRows, differs, is_mean
from foveal.pipeline.datasets.table import LabelTable
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.tables.cells import BLANKS, NUMBERED, is_number, plain, split_unit
from foveal.runtime.text import command, pluralize, summarize_names
from foveal.shards.labels import Floats, Scale

GOOD = {"good", "high", "yes", "y", "true", "positive", "keep", "like", "1"}
VERDICTS = GOOD | {"bad", "low", "no", "n", "false", "negative", "reject", "dislike", "0"}
# A label's heading has only known words, so `blur_score` and `ratings`, a count, are not taken.
LABEL = "scores?|mos|rating|mean|avg|average|labels?|quality|aesthetics?|stars?|grade|vote|verdict"
LABEL += "|good|keep(er)?|liked?"
FILLER = r"my|user|human|overall|final|image|photo|opinion|xmp|is|out|of|to|\d+"
LABEL_HEADING = f"(({FILLER}) )*({LABEL})( ?({LABEL}|{FILLER}))*"
REVERSED = "(rank|reject|place|position|bad|worst|dislike|discard|delete|dmos|error|blur)"
RATER = "(rater|judge|annotator|reviewer|user|worker|voter|observer|participant)"
# Numbered headings have only known words too, so `rater_id_1` and `face_count_1` are not taken.
RATER_WORD = rf"({LABEL}|{FILLER}|{RATER}|{REVERSED}\w*|by|from)s?"
RATER_STEM = f"({RATER_WORD} )*{RATER}s?( {RATER_WORD})*"
COUNT = "(vote|count|star|bin|prob|num|n)s?"
COUNT_WORD = f"({COUNT}|{LABEL}|number|total|share|fraction|percent|pct|of|for)s?"
COUNT_STEM = f"({COUNT_WORD} )*{COUNT}( {COUNT_WORD})*"
# `rating_1` may count the 1s, or be the first person's rating.
UNCLEAR_STEM = "|c|p|r|v|rating|score|label"
# So may `vote_1` and `stars_1`, though they are the usual headings of a histogram.
VOTE_STEM = f"(({LABEL})s? )*(vote|star)s?( ({LABEL})s?)*"
HIGHEST_RATING = 100  # A larger number is a count.
USUAL_BINS = 5
RARE_ENDS = 3  # The first and the last rater are never both this many times harsher than another.
STEPS = 10  # A range of scores is cut into this many steps, or fewer whole ones.
Range = tuple[float, float]


class Layout(NamedTuple):
    """Which columns hold the labels, and in what form."""

    # `votes` has a row for each vote, and `raters` a column for each rater.
    kind: Literal["score", "votes", "raters", "histogram", "unclear"]
    columns: list[int]
    rater: int | None = None  # The column that says who voted.
    means: Sequence[int] = ()  # Other columns with a label's heading, which must be the mean.


def find_layout(table: LabelTable, photo: int) -> Layout:
    """The layout that the options or headings give. Stops if low labels may be the good ones."""
    layout = _choose_layout(table, photo)
    doubtful = np.isin(layout.columns, table.matching(f"(.*[^a-z])?{REVERSED}.*"))
    # In a histogram such as `bad,fair,good`, one such heading only names a rating.
    if not table.source.direction and (layout.kind != "histogram" or doubtful.all()):
        advice = "may be better when low. Give --direction lower or higher."
        table.refuse(doubtful, layout.columns, advice)
    return layout


def _choose_layout(table: LabelTable, photo: int) -> Layout:
    source, raters = table.source, table.matching(f"{RATER} ?(id|name)?")[:1]
    if source.rater_column and source.rater_column != "none":
        raters = table.listed(source.rater_column, "--rater-column")
    if source.rater and len(raters) != 1:
        own = table.matching(f"(.* )?{plain(source.rater)}")
        return Layout("score", [table.only(own, "--rater, or give --rater-column")])
    if len(raters) > 1:
        return Layout("raters", raters)
    filled = [n for n in range(len(table.header)) if n != photo and _holds_labels(table.sample(n))]
    label = table.matching(LABEL_HEADING)
    if source.label_column:
        if len(label := table.listed(source.label_column, "--label-column")) > 1:
            return Layout("histogram", label)
    elif numbered := _numbered_layout(table, filled):
        others = set(table.matching(f"{LABEL_HEADING}|{MEAN}")) - {photo, *numbered.columns}
        return numbered._replace(means=sorted(others))
    elif filled and not label:
        problem = f"no heading ({summarize_names(table.header, 20)}) says that it is the label"
        advice = "Give --label-column and --direction higher or lower, or list raters with"
        raise FovealError(f"{table}: {problem}. {advice} --rater-column.")
    label = [table.only([n for n in label if n in filled] or label, "--label-column")]
    rater = raters[0] if raters else None
    return Layout("votes" if raters or source.rater_column else "score", label, rater)


def _numbered_layout(table: LabelTable, filled: list[int]) -> Layout | None:
    """The table's only set of columns like `rater_1, rater_2` or `vote_1 ... vote_5`, if any."""
    layouts = []
    for stem, columns in table.numbered_columns().items():
        if re.fullmatch(RATER_STEM, stem) and len(set(columns) & set(filled)) > 1:
            layouts.append(Layout("raters", columns))
        elif re.fullmatch(COUNT_STEM, stem) and len(columns) > 2:
            is_unclear = re.fullmatch(VOTE_STEM, stem) and not table.header[columns[0]][0].isdigit()
            layouts.append(Layout("unclear" if is_unclear else "histogram", columns))
        elif re.fullmatch(UNCLEAR_STEM, stem) and len(columns) > 2:
            layouts.append(Layout("unclear", columns))
    if len(layouts) > 1:
        raise FovealError(f"{table} has several sets of votes. {_advice(table, layouts[0])}")
    return layouts[0] if layouts else None


def _holds_labels(cells: list[str]) -> bool:
    cells = [cell.lower() for cell in cells if cell.lower() not in BLANKS]
    return 2 * sum(cell in VERDICTS or is_number(cell) for cell in cells) > len(cells)


def _advice(table: LabelTable, layout: Layout) -> str:
    names = command(",".join(table.header[column] for column in layout.columns))
    advice = f"Give --rater-column {names} for raters, or --label-column {names} for a histogram"
    if layout.means:
        mean = command(table.header[layout.means[0]])
        advice += f", or --label-column {mean} for that column alone"
    return f"{advice}."


def read_ratings(rows: LabelRows, layout: Layout, bounds: str | None) -> Scale:
    """Fill in the rows' scores and votes, and skip those that have none. `bounds` is --scale."""
    source, table, columns = rows.source, rows.table, layout.columns
    given = _parse_range(bounds) if bounds else None
    if layout.kind == "score" and not source.label_column:
        _refuse_own_scores(table, columns[0])
    if is_histogram := _is_histogram(rows, layout, given):
        scale = _histogram_scale(table, columns, given)
        rows.count_votes(scale, columns, table.numbers(columns))
    else:
        scale = _read_scores(rows, layout, given)
    rows.check_means(layout.means, _advice(table, layout))
    rows.skip(np.isnan(rows.scores), "no votes" if is_histogram else "no label")
    advice = "is a second label for its photo. Keep one or, for votes, give --rater-column none."
    rows.table.refuse(rows.scores != rows.scores[rows.first_rows()], columns[:1], advice)
    how = ", one for each rater" if len(columns) > 1 and not is_histogram else ""
    if source.direction == "lower":
        rows.scores = np.round(scale.ratings[0] + scale.ratings[-1] - rows.scores, 9)
        rows.votes, how = rows.votes[:, ::-1], f"{how}, reversed,"
    used = summarize_names([repr(table.header[column]) for column in columns])
    files = summarize_names([path.name for path in table.paths])
    rows.notes.insert(0, f"Read {used}{how} as {scale}, from {files}.")
    return scale


def _is_histogram(rows: LabelRows, layout: Layout, given: Range | None) -> bool:
    """Tell a histogram from raters' columns by a mean beside them, else by headings and cells."""
    table, columns, means = rows.table, layout.columns, list(layout.means)
    if layout.kind != "unclear" and not (layout.kind == "histogram" and means):
        return layout.kind == "histogram"
    table.check_calculated(means)
    values = np.ma.masked_invalid(table.numbers(columns))
    if stated := list(rows.stated_means(means).values()):
        as_raters = np.ma.filled(values.mean(axis=1), np.nan)
        if not any(is_mean(column, as_raters) for column in stated):
            return True  # The caller checks it against the histogram's mean.
        ratings = np.linspace(*given, len(columns)) if given else _heading_numbers(table, columns)
        as_counts = np.ma.filled((values * ratings).sum(axis=1) / values.sum(axis=1), np.nan)
        # Both readings may fit, if the means are rounded.
        raters_off = sum(differs(column, as_raters).sum() for column in stated)
        counts_off = sum(differs(column, as_counts).sum() for column in stated)
        if raters_off != counts_off:
            return bool(counts_off < raters_off)
    else:
        are_shares = np.ma.allclose(values.sum(axis=1), 1, atol=0.03)
        is_usual = columns[0] in table.matching(r"c? ?[\d ]+|.*(vote|star).*")
        if layout.kind == "histogram" or are_shares or (is_usual and _are_counts(values)):
            return True
    raise FovealError(f"{table} can be read two ways. {_advice(table, layout)}")


def _are_counts(values: Floats) -> bool:
    """Whether the cells can only be counts of votes. Raters may give 0, and may hardly agree."""
    # With a set number of votes, one cell's gain is another's loss.
    trade_off = 2 * values.sum(axis=1).var() < values.var(axis=0).sum()
    means = values.mean(axis=0)
    has_rare_ends = RARE_ENDS * means[[0, -1]].max() < means.max()
    # In a histogram, a zero is a rating that nobody gave.
    has_gaps = values.min() <= 0 and values.max() > 1
    # A few raters may show either sign by chance, so a few columns need equal totals.
    is_few = values.shape[1] < USUAL_BINS
    is_plausible = np.ptp(values.sum(axis=1)) == 0 if is_few else trade_off or has_rare_ends
    return bool(values.max() > HIGHEST_RATING or (has_gaps and is_plausible))


def _refuse_own_scores(table: LabelTable, column: int) -> None:
    """Cut to two columns, a file of `foveal score` still has its headings and four decimals."""
    heading, cells = table.header[column], table.sample(column)
    fine = sum(bool(re.fullmatch(r"-?\d+[.,]\d{3,4}", cell)) for cell in cells)
    if "path" in table.header and heading in ("score", "quality") and 2 * fine > len(cells):
        raise FovealError(
            f"{table} has the headings and decimals of Foveal's own scores, which are no labels. "
            f"If people gave these, add --label-column {heading}. Otherwise give other --labels"
            f"{', or --stars' if table.source.stars else ''}."
        )


def _read_scores(rows: LabelRows, layout: Layout, given: Range | None) -> Scale:
    """Each cell is one rating. Several whole ratings of a photo become its votes."""
    if (rater := rows.source.rater) and layout.rater is not None:
        names = [name.removesuffix(".0") for name in rows.table.column(layout.rater)]
        check_choice("--rater", wanted := rater.removesuffix(".0"), sorted(set(names)))
        rows.skip([name != wanted for name in names], "not rated by this rater")
    values, bounds = _read_values(rows.table, layout.columns, given)
    (low, high), count, rated = bounds or (0, 1), len(values), ~np.isnan(values)
    photos = rows.first_rows() if layout.kind == "votes" else np.arange(count)
    owners, ratings = photos[rated.nonzero()[0]], values[rated]
    totals = np.bincount(owners, minlength=count)
    rows.scores = (np.bincount(owners, ratings, count) / np.where(totals, totals, np.nan))[photos]
    if layout.kind == "votes" and not rated.all():
        rows.notes.append(f"Left out {pluralize(int((~rated).sum()), 'row')} with no vote.")
    whole = low % 1 == high % 1 == 0 and high - low <= STEPS
    are_votes = totals.max() > 1 and whole and not (ratings % 1).any()
    steps = int(high - low) if whole and (are_votes or not bounds or high - low > 1) else STEPS
    rows.votes = np.zeros((count, steps + 1))
    if are_votes:
        np.add.at(rows.votes, (owners, (ratings - low).astype(int)), 1)
    bins = _even_steps(low, high, steps + 1)
    return Scale("votes" if are_votes else "score" if bounds else "binary", bins)


def _read_values(
    table: LabelTable, columns: list[int], given: Range | None
) -> tuple[Floats, Range | None]:
    """The (rows, columns) ratings and their range, which is None for good/bad labels."""
    cells = np.array([list(map(str.lower, table.column(n))) for n in columns], object).T
    tops = {cell: split_unit(cell)[1] for cell in set(cells.flat) - BLANKS}
    if any(not is_number(cell) for cell in VERDICTS.intersection(tops)):
        known = np.isin(cells, list(VERDICTS))
        table.refuse(~known & ~np.isin(cells, list(BLANKS)), columns, "is neither good nor bad.")
        return np.where(known, np.isin(cells, list(GOOD)), np.nan), None
    values, heading = table.numbers(columns), plain(table.header[columns[0]])
    if top := max(filter(None, tops.values()), default=None):
        # Five full stars do not show their top, and a bare 0.8 may mean 80%.
        odd = [cell for cell in tops if tops[cell] != top and (tops[cell] or top == 100)]
        table.refuse(np.isin(cells, odd), columns, f"is not out of {top}. Use one unit throughout.")
    from_xmp = "xmp" in heading or (heading == "rating" and "SourceFile" in table.header)
    if (zero := table.source.zero) == "unrated" or (from_xmp and not zero):
        values[(values == 0) | (values == -1)] = np.nan  # In XMP, -1 is a rejected photo.
        given = given or ((1, 5) if from_xmp else None)
    scores = values[~np.isnan(values)]
    advice = "is not a label, and nor is any cell below it. Check --label-column."
    table.refuse([not scores.size], columns, advice)
    if not given and not top and zero != "unrated" and np.isin(scores, (0, 1)).all():
        return values, None
    if not (given or zero) and re.search("rating|star", heading) and {*scores} <= {*range(-1, 6)}:
        table.refuse(values <= 0, columns, "may mean unrated. Give --zero unrated or --zero score.")
    if not given and top:
        given = (min(1 if top <= STEPS else 0, math.floor(scores.min())), top)
    if not given:
        alone = np.isfinite(values) & (np.ptp(scores) < 1e-9)
        advice = "is the only score, so there is nothing to learn. Rate more photos or, to store"
        table.refuse(alone, columns, f"{advice} these as they are, give their range with --scale.")
        advice = "is far from the other scores. Fix it, or give their range with --scale."
        table.refuse(np.isin(values, _outliers(scores)), columns, advice)
    low, high = given or rounded_range(scores)
    advice = f"is outside {low:g} to {high:g}. Fix it, or widen --scale."
    table.refuse((values < low) | (values > high), columns, advice)
    return values, (low, high)


def _outliers(scores: Floats) -> list[float]:
    """Likely typos: up to a quarter of the scores, beyond a gap wider than the others' range."""
    if scores.min() >= 1 and scores.max() <= 10:
        return []
    outliers = []
    for sign in 1, -1:
        rising = np.sort(sign * scores)
        reach = (np.maximum(rising[:-1], 0) - min(rising[0], 0)) * (1 + 8 / len(scores))
        gaps = np.flatnonzero((np.diff(rising) > reach) & (reach > 0)) + 1
        outliers += [sign * rising[gap] for gap in gaps if gap >= 0.75 * len(scores)]
    return outliers


def rounded_range(scores: Floats) -> Range:
    """Round numbers around the scores: 1 to 5 for 1.2 to 4.8, and 0 to 100 for 3 to 97."""
    low, high = float(np.min(scores)), float(np.max(scores))
    digits = -math.floor(math.log10((high - low) / 2))
    step = 10.0**-digits
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    return min(low, round(first * step, digits)), max(high, round(last * step, digits))


def _parse_range(text: str) -> Range:
    number = r"(-?\d{1,15}(?:\.\d+)?(?:e[-+]?\d\d?)?)"
    match = re.fullmatch(rf"{number} ?(?:-|\.\.|:|to) ?{number}", text)
    if not match or float(match[1]) >= float(match[2]):
        raise FovealError(f"--scale {text!r} is not LOW-HIGH. Write it like 1-5, 0-100 or -3-3.")
    return float(match[1]), float(match[2])


def _histogram_scale(table: LabelTable, columns: list[int], given: Range | None) -> Scale:
    """Ratings from --scale, else from the numbers in the headings, else 1, 2, 3, ..."""
    headings, count = [table.header[column] for column in columns], len(columns)
    numbers = _heading_numbers(table, columns)
    if given or not table.has_header or len(numbers) < count:
        low, high = given or (1, count)
        return Scale("votes", _even_steps(low, high, count))
    low, second, *_ = ratings = _even_steps(numbers[0], numbers[-1], count)
    if low >= second or not np.allclose(ratings, numbers, atol=0.01):
        advice = "do not rise in even steps. Give each rating one column, or give --scale LOW-HIGH."
        raise FovealError(f"{table}: the ratings of {', '.join(headings)} {advice}")
    if low > 1 and second - low == 1:
        advice = f"Give --scale 1-{count} or --scale {low:g}-{ratings[-1]:g}."
        raise FovealError(f"{table}: the first column, {headings[0]!r}, may be rating 1. {advice}")
    return Scale("votes", ratings)


def _heading_numbers(table: LabelTable, columns: list[int]) -> list[float]:
    return [float(match[2]) for n in columns if (match := NUMBERED.fullmatch(table.header[n]))]


def _even_steps(low: float, high: float, count: int) -> tuple[float, ...]:
    inner = (float(f"{step:.15g}") for step in np.linspace(low, high, count)[1:-1])
    return (float(low), *inner, float(high))
