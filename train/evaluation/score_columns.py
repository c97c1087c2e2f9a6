"""Finds the scores, and any distribution of ratings, among the columns of a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.runtime.tables.cells import BLANKS, NUMBERED, is_number
from foveal.runtime.tables.formats import SAMPLE_ROWS
from foveal.runtime.tables.table import Table
from foveal.runtime.terminal import say, warn
from foveal.runtime.text import summarize_names
from foveal.shards.labels import Floats, Rows
from foveal.train.evaluation.predictions_csv import HEADINGS

SCORE_HEADINGS = "path", "score", "spread", "percentile"
# Headings of numbers that tables often hold beside their predictions.
BYSTANDERS = (
    r"(actual|true|real|human|gt|ground truth|target|label)( (score|mos|mean|rating|label))?|y true"
    r"|(\w+ )?(std|sd|stdev|var|variance)|spread|percentile|rank|fold|seed|split|width|height"
    r"|group|index|idx|row|unnamed \d+|(actual|predicted) high|trained on"
)
PREDICTED = r".*\bpred.*"
LOW_HIGH = (0.0, 1.0)
SUM_TOLERANCE, MEAN_TOLERANCE = 0.05, 0.02  # For rounding. The second is a share of the scale.


@dataclass(frozen=True)
class Values:
    """Each row's score, which is NaN where it has none, and its probability of each of `bins`."""

    scores: Floats
    bins: tuple[float, ...]
    probabilities: Floats

    @property
    def output_names(self) -> list[str]:
        return ["low", "high"] if self.bins == LOW_HIGH else [f"{rating:g}" for rating in self.bins]

    def take(self, rows: Rows) -> "Values":
        return Values(self.scores[rows], self.bins, self.probabilities[rows])


def read_values(
    table: Table, photo_columns: list[int], name: str | None, ratings: tuple[float, ...]
) -> Values:
    """Read the column `name`, or the only one that can be meant. `ratings` are the store's."""
    option = f"column, as in {table}:COLUMN"
    numeric = [
        n for n in range(len(table.header)) if n not in photo_columns and _is_numeric(table, n)
    ]
    distributions = list(_distributions(table, numeric, option))
    taken = {*photo_columns, *(column for columns, _, _ in distributions for column in columns)}
    # Predictions that mostly failed still count, or a column of labels would stand in for them.
    column = _score_column(table, sorted({*numeric, *table.matching(PREDICTED)} - taken), name)
    if column is None:
        if len(distributions) != 1:
            problem = "several distributions" if distributions else "no column of predictions"
            raise FovealError(
                f"{table} has {problem} ({summarize_names(table.header, 20)}). "
                f"Name the column of scores, as in {table}:COLUMN."
            )
        _, bins, probabilities = distributions[0]
        return Values(probabilities @ bins, bins, probabilities)

    scores = table.numbers([column], option)[:, 0]
    known = ~np.isnan(scores)
    for columns, own_bins, probabilities in distributions:
        # JSON numbers a distribution from 1, whatever its ratings are.
        for bins in own_bins, ratings, LOW_HIGH:
            if len(bins) == len(columns):
                errors = np.abs(probabilities[known] @ bins - scores[known])
                if (errors <= MEAN_TOLERANCE * np.ptp(bins)).all():
                    return Values(scores, bins, probabilities)
    if distributions:
        warn(
            f"{table}: {table.header[column]!r} is not the mean of the table's distribution in "
            "every row, so the distribution is not evaluated."
        )
    return Values(scores, (), np.zeros((len(scores), 0)))


def _score_column(table: Table, numeric: list[int], name: str | None) -> int | None:
    option = f"{table}:COLUMN"
    if not name and table.has_headings(HEADINGS):
        name = "predicted"
    elif not name and table.has_headings(SCORE_HEADINGS):
        name = "score"
    if name:
        return table.named(name, option)
    passed_over = table.matching(BYSTANDERS)
    if table.matching(PREDICTED):  # Beside a prediction, the mean opinion score is the label.
        passed_over += table.matching("mos")
    if table.has_header:  # The index that pandas writes has no heading.
        passed_over += table.matching("column 1")
    if not (columns := [n for n in numeric if n not in passed_over]):
        return None
    column = table.only(columns, option)
    if len(table.header) > 2:
        say(f"Took the predictions in {table} from the column {table.header[column]!r}.")
    return column


def _is_numeric(table: Table, column: int) -> bool:
    """Judged by most of its cells, so that a typing error is reported and not passed over."""
    filled = (cell for cell in map(str.strip, table.grid[:, column]) if cell.lower() not in BLANKS)
    cells = list(islice(filled, SAMPLE_ROWS))
    return 2 * sum(map(is_number, cells)) > len(cells)


def _distributions(
    table: Table, numeric: list[int], option: str
) -> Iterator[tuple[list[int], tuple[float, ...], Floats]]:
    """Each group of columns that sums to 1 or to 100: its columns, its bins and its shares."""
    groups = {
        tuple(columns): tuple(
            float(match[2]) for n in columns if (match := NUMBERED.fullmatch(table.header[n]))
        )
        for columns in table.numbered_columns().values()
    }
    groups[(*table.matching("p low"), *table.matching("p high"))] = LOW_HIGH
    for group, bins in groups.items():
        if len(columns := list(group)) < 2 or not set(columns) <= set(numeric):
            continue
        shares = table.numbers(columns, option)
        sums, filled = shares.sum(axis=1), ~np.isnan(shares).all(axis=1)
        for total in 1, 100:
            is_whole = (np.abs(sums / total - 1) <= SUM_TOLERANCE) & (shares >= 0).all(axis=1)
            if 2 * is_whole.sum() > filled.sum():
                advice = f"starts a distribution that does not add up to {total}. Fix the row."
                table.refuse(filled & ~is_whole, columns[:1], advice)
                yield columns, bins, shares / sums[:, None]
