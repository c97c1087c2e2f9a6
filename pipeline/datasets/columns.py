"""Decides which columns of a table hold the photo and its label."""

import re
from collections import defaultdict
from collections.abc import Sequence

from foveal.pipeline.datasets.listing import is_photo
from foveal.pipeline.datasets.numbers import BLANKS, is_number
from foveal.pipeline.datasets.table import PHOTO_HEADING, VAGUE_PHOTO_HEADINGS, Table, plain
from foveal.runtime.errors import FovealError
from foveal.runtime.text import first_few

VERDICTS = {
    **dict.fromkeys(("good", "high", "yes", "y", "true", "positive", "keep", "like", "1"), 1.0),
    **dict.fromkeys(("bad", "low", "no", "n", "false", "negative", "reject", "dislike", "0"), 0.0),
}
# The hyphen is a sign in `vote_-1`, and a separator in `vote-1`.
NUMBERED = re.compile(r"(\D*?)((?:(?<![^\W_])-)?\d+(?:\.\d+)?)(\D*)")
VOTE_STEM = re.compile(r"((vote|count|rating|score|star|label|bin|prob|num|c|n|p|r|v)s?( |$))*")
LABEL_WORD = re.compile(r"\b(score|mos|rating|mean|average|label|quality|aesthetic|star|grade)s?\b")
STATISTIC_WORD = re.compile(r"\b(std|sd|stdev|var|variance|count|n|num|number|date|id)\b")


class NoSuchColumn(FovealError):
    """The table may be about something other than labels."""


def named_column(table: Table, name: str, option: str) -> int:
    """The column that an option names, by its heading or its position from 1."""
    for key in (str.strip, plain):
        if found := [n for n, heading in enumerate(table.header) if key(heading) == key(name)]:
            return only_column(table, found, f"{option} with its position, from 1")
    if name.strip().isdecimal() and 1 <= int(name) <= len(table.header):
        return int(name) - 1
    raise FovealError(
        f"{table.path} has no column {name!r}. Give {option} one of: {first_few(table.header, 20)}."
    )


def only_column(table: Table, candidates: Sequence[int], option: str) -> int:
    if len(candidates) > 1:
        names = first_few([repr(table.header[column]) for column in candidates], 6)
        raise FovealError(f"{table.path}: several columns fit ({names}). Choose with {option}.")
    if not candidates:
        raise NoSuchColumn(
            f"{table.path}: none of the columns ({first_few(table.header, 20)}) is known to fit. "
            f"Name one with {option}."
        )
    return candidates[0]


def photo_column(table: Table, name: str | None) -> int:
    if name:
        return named_column(table, name, "--photo-column")
    headings = list(enumerate(map(plain, table.header)))
    files = [column for column, _ in headings if any(map(is_photo, table.sample(column)))]
    named = [column for column, heading in headings if PHOTO_HEADING.fullmatch(heading)]
    vague = [column for column, heading in headings if heading in VAGUE_PHOTO_HEADINGS]
    both = [column for column in files if column in named]
    return only_column(table, both or files or named or vague, "--photo-column")


def label_columns(table: Table, names: str) -> list[int]:
    """What --label-column names: one column, or a histogram's columns with commas between."""
    parts = [names] if names in table.header else names.split(",")
    return [named_column(table, part, "--label-column") for part in parts]


def heading_number(heading: str) -> float | None:
    match = NUMBERED.fullmatch(heading)
    return float(match[2]) if match else None


def histogram_columns(table: Table, bins: int | None = None) -> list[int]:
    """Columns such as `vote_1` ... `vote_5` in rising order, or none.

    Without a known number of `bins` the name must suggest votes, which `rater_1` does not.
    """
    families: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for column, heading in enumerate(table.header if table.has_header else ()):
        if match := NUMBERED.fullmatch(heading):
            stem = plain(f"{match[1]} {match[3]}").removesuffix("s")  # 1 star, 2 stars
            families[stem].append((float(match[2]), column))
    fitting = [
        [column for _, column in sorted(family)]
        for stem, family in families.items()
        if (len(family) == bins if bins else len(family) > 2 and VOTE_STEM.fullmatch(stem))
    ]
    if len(fitting) > 1:
        first, second = (",".join(table.header[n] for n in family) for family in fitting[:2])
        raise FovealError(
            f"{table.path} has more than one histogram. Choose with --label-column {first!r} "
            f"or {second!r}."
        )
    return fitting[0] if fitting else []


def fixed_histogram_columns(table: Table, names: str | None, bins: int) -> list[int]:
    """The histogram of a data set whose scale is known."""
    columns = label_columns(table, names) if names else histogram_columns(table, bins)
    if len(columns) != bins:
        raise FovealError(
            f"{table.path} needs {bins} columns of votes, such as vote_1 to vote_{bins}, and has: "
            f"{first_few(table.header, 20)}. List them with --label-column, with commas between."
        )
    return columns


def score_column(table: Table, taken: Sequence[int | None]) -> int:
    """The column whose heading suggests a label, else the only one whose cells do."""
    free = [(n, plain(heading)) for n, heading in enumerate(table.header) if n not in taken]
    free = [(column, heading) for column, heading in free if not STATISTIC_WORD.search(heading)]
    named = [column for column, heading in free if LABEL_WORD.search(heading)]
    filled = [column for column, _ in free if _holds_labels(table.sample(column))]
    both = [column for column in named if column in filled]
    return only_column(table, both or named or filled, "--label-column")


def _holds_labels(cells: list[str]) -> bool:
    cells = [cell.lower() for cell in cells if cell.lower() not in BLANKS]
    return 2 * sum(cell in VERDICTS or is_number(cell) for cell in cells) > len(cells)
