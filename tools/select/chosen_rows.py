"""Decides which rows of a file of scores to keep. SQLite sorts them on disk."""

import math
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from foveal.pipeline.metadata.choices import KEEP, REJECT, Chosen, Name, match_choices, read_choices
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import say
from foveal.runtime.text import pluralize
from foveal.tools.score_files.changes import check_agree
from foveal.tools.score_files.exclusions import Exclusions
from foveal.tools.score_files.keepers import Members
from foveal.tools.score_files.reader import ScoredFiles, read_figures
from foveal.tools.score_files.row import Score

# After the path and the key, which are kept as bytes since they need not be UTF-8.
FIELDS = ("score", "quality", "group", "width", "height", "fingerprint", "image_column")
COLUMNS = ", ".join(f"[{name}]" for name in ("path", "key", *FIELDS))
VALUES = ", ".join("?" * (2 + len(FIELDS)))
# A row's `rank` is the figure that it is ranked by, or NULL if it misses a minimum.
DISTINCT = f"""
    CREATE TABLE distinct_rows AS
    SELECT {COLUMNS}, rank, min(rowid) AS row, count() AS repeats FROM rows GROUP BY path, key
"""
REPEATED = f"""
    SELECT {COLUMNS} FROM rows WHERE path IN (SELECT path FROM distinct_rows WHERE repeats > 1)
    ORDER BY path, key, rowid
"""
PASSING = f"SELECT {COLUMNS} FROM distinct_rows WHERE rank NOTNULL ORDER BY rank DESC, row"
PASSING_MEMBERS = PASSING.replace("WHERE", "WHERE [group] = ? AND")
MEMBERS = f"SELECT {COLUMNS} FROM distinct_rows WHERE [group] = ? ORDER BY row"
EVERY = f"SELECT {COLUMNS} FROM distinct_rows"
ANY_GROUP = "SELECT 1 FROM rows WHERE [group] IS NOT NULL"
UNGROUP_LONE_ROWS = """
    UPDATE distinct_rows SET [group] = NULL
    WHERE [group] IN (SELECT [group] FROM distinct_rows GROUP BY [group] HAVING count() = 1)
"""
# A row with no group is its own.
COUNT_GROUPS = "SELECT count(DISTINCT coalesce([group], row)) FROM distinct_rows"


@dataclass(frozen=True)
class Rule:
    """What to keep. `top` is a count, or a share of the scored rows or of their groups."""

    top: int | Fraction | None = None
    minimums: tuple[tuple[str, float], ...] = ()  # Each is a column, and its lowest value.
    rank_by: str = "score"
    best_of_group: bool = False
    choices: Path | None = None


class Choice:
    """The rows that reach the minimums, then the best of each group, and then the `top` of those.

    Rejected photos are passed over. Of rows that rank the same, the earlier is kept. A person's
    `choices` overrule this. The gallery follows the same rule, in tools/preview/choices.js.
    """

    def __init__(self, db: sqlite3.Connection, scores: Path, rule: Rule) -> None:
        self._db, self._scores, self._find = db, scores, ScoredFiles(scores).resolve
        self._exclusions, self.unscored = Exclusions(self._find), 0
        self._highest: dict[str, float] = {}
        self._blanks: Counter[str] = Counter()
        db.execute(f"CREATE TABLE rows ({COLUMNS}, rank)")
        db.execute(f"CREATE TABLE chosen ({COLUMNS})")
        db.executemany(f"INSERT INTO rows VALUES ({VALUES}, ?)", self._scored(rule))
        db.execute(DISTINCT)
        (self.scored,) = db.execute("SELECT count() FROM distinct_rows").fetchone()
        self._check(rule)
        top = rule.top
        if isinstance(top, Fraction):
            total = db.execute(COUNT_GROUPS).fetchone()[0] if rule.best_of_group else self.scored
            top = math.ceil(top * total)
        self._choices: dict[Name, Chosen] = {}
        keeps = self._read_choices(rule.choices) if rule.choices else []
        if rule == Rule(choices=rule.choices):
            top = 0
        passing = self._best_of_groups() if rule.best_of_group else self._allowed(PASSING)
        undecided = (row for row in passing if not self._chosen(row).choice)
        kept = chain(keeps, islice(undecided, top and max(0, top - len(keeps))))
        db.executemany(f"INSERT INTO chosen VALUES ({VALUES})", map(_to_cells, kept))
        self.count, self.lowest = db.execute("SELECT count(), min(score) FROM chosen").fetchone()
        for note in self._exclusions.notes():
            say(note)
        if not self.count:
            raise FovealError(
                "Nothing is left to select: the photos miss a minimum, are left out, or are "
                "lesser copies of others. Lower a minimum, or score more photos."
            )

    def rows(self) -> Iterator[Score]:
        """The chosen rows, in the order of their paths."""
        return self._select(f"SELECT {COLUMNS} FROM chosen ORDER BY path")

    def rows_by_path(self) -> Iterator[tuple[str, dict[str | None, Score]]]:
        """Each chosen path in order, with its chosen rows by key. A photo's key is None."""
        for path, rows in groupby(self.rows(), lambda row: str(row.path)):
            yield path, {row.key: row for row in rows}

    def containers(self) -> list[str]:
        """The tars and Parquet files that have scored rows, chosen or not."""
        rows = self._db.execute("SELECT DISTINCT path FROM distinct_rows WHERE key IS NOT NULL")
        return [os.fsdecode(path) for (path,) in rows]

    def folders(self) -> set[str]:
        """The folders that have scored photos, chosen or not."""
        rows = self._db.execute("SELECT path FROM distinct_rows WHERE key IS NULL")
        return {os.fsdecode(os.path.dirname(path)) for (path,) in rows}  # noqa: PTH120 - for speed

    def _scored(self, rule: Rule) -> Iterator[tuple[Any, ...]]:
        """The cells of each row that has a score, and then its rank."""
        lowest = {rule.rank_by: -math.inf} | dict(sorted(rule.minimums))
        for row, figures in read_figures(self._scores, list(lowest)):
            if row.error:
                self.unscored += 1
                continue
            rank = figures[0]
            for column, figure in zip(lowest, figures, strict=True):
                if figure is None:
                    self._blanks[column] += 1
                elif figure > self._highest.get(column, -math.inf):
                    self._highest[column] = figure
                if figure is None or figure < lowest[column]:
                    rank = None
            yield *_to_cells(row), rank

    def _select(self, query: str, *values: object) -> Iterator[Score]:
        return map(_to_row, self._db.execute(query, values))

    def _allows(self, row: Score) -> bool:
        return self._exclusions.allows(row, (str(row.path), row.key) in self._choices)

    def _allowed(self, query: str, *values: object) -> Iterator[Score]:
        return filter(self._allows, self._select(query, *values))

    def _read_choices(self, file: Path) -> list[Score]:
        """Return the rows that the person kept."""
        photos = ((str(row.path), row.key, row.fingerprint) for row in self._select(EVERY))
        self._choices = match_choices(read_choices(file), photos)
        keeps = (row for row in self._select(EVERY) if self._chosen(row).choice == KEEP)
        return list(filter(self._allows, keeps))

    def _chosen(self, row: Score) -> Chosen:
        return self._choices.get((str(row.path), row.key)) or Chosen(str(row.path))

    def _best_of_groups(self) -> Iterator[Score]:
        """From the highest rank down. A group's files are read only once it is reached."""
        self._db.execute("CREATE INDEX by_group ON distinct_rows ([group])")
        self._db.execute(UNGROUP_LONE_ROWS)  # So that `best` stays small.
        best: dict[str, dict[Score, Score]] = {}
        for row in self._select(PASSING):
            if row.group is None:
                if self._allows(row):
                    yield row
                continue
            if row.group not in best:
                best[row.group] = self._stand_in(row.group)
            if photo := best[row.group].get(row):
                yield photo

    def _stand_in(self, group: str) -> dict[Score, Score]:
        """The photo that stands for a group, if any, by the row whose place it takes."""
        # The gallery showed a photo that was rejected there, even if a sidecar has since said so.
        rows = [
            row
            for row in self._select(MEMBERS, group)
            if self._chosen(row).choice == REJECT or self._allows(row)
        ]
        allowed = set(rows)
        passing = [row for row in self._select(PASSING_MEMBERS, group) if row in allowed]
        if pick := next((row for row in rows if self._chosen(row).best), None):
            # It takes the highest place, so that picking a frame never drops its group.
            return dict.fromkeys(passing[:1], pick)
        if any(self._chosen(row).choice == KEEP for row in rows):
            return {}
        left = (row for row in Members(rows, self._find).ranked() if not self._chosen(row).choice)
        return next(({row: row} for row in left if row in passing), {})

    def _check(self, rule: Rule) -> None:
        if not self.scored:
            raise FovealError(f"{self._scores} holds no scores, so there is nothing to select.")
        for column, count in self._blanks.items():
            if column not in self._highest:
                raise FovealError(f"{self._scores} has no numbers in a column called `{column}`.")
            say(f"Did not rank {pluralize(count, 'row')} with no `{column}`.")
        for column, lowest in rule.minimums:
            if lowest > (highest := self._highest[column]):
                raise FovealError(
                    f"No {column} reaches {lowest:g}: the highest is {highest:g}. Ask for less."
                )
        for _, (first, *others) in groupby(self._select(REPEATED), attrgetter("path", "key")):
            for other in others:
                check_agree(first, other, self._scores)
        if rule.best_of_group and not self._db.execute(ANY_GROUP).fetchone():
            raise FovealError(
                f"{self._scores} has no groups. Score again with --groups, or drop --best-of-group."
            )


_fields_of = attrgetter(*FIELDS)


def _to_cells(row: Score) -> tuple[Any, ...]:
    return os.fsencode(str(row.path)), row.key and os.fsencode(row.key), *_fields_of(row)


def _to_row(cells: tuple[Any, ...]) -> Score:
    path, key, *others = cells
    fields = dict(zip(FIELDS, others, strict=True))
    return Score(os.fsdecode(path), key=key and os.fsdecode(key), **fields)
