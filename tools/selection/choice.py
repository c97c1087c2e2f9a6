"""Decides which rows of a file of scores to keep. SQLite sorts them on disk."""

import math
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.tools.scoring.groups import merit
from foveal.tools.scoring.score import Score
from foveal.tools.scoring.score_file import read_scores

SAME_SCORE = 0.01  # Two devices agree on a photo at least this well.
# Names are kept as bytes, since they need not be UTF-8. A row with no group is its own.
DISTINCT = """
    CREATE TABLE distinct_rows AS
    SELECT min(rowid) AS row, path, key, min(score) AS score, max(score) - min(score) AS gap,
           max(merit) AS merit, coalesce(min(group_id), min(rowid)) AS group_id,
           max(fingerprint) AS fingerprint, max(image_column) AS image_column
    FROM rows GROUP BY path, key
"""
PASSING = "SELECT * FROM distinct_rows WHERE score >= :lowest"
BEST_OF_GROUP = f"""
    SELECT * FROM (
        SELECT *, row_number() OVER (PARTITION BY group_id ORDER BY merit DESC, score DESC, row)
        AS place FROM ({PASSING})
    ) WHERE place = 1
"""


@dataclass(frozen=True)
class Rule:
    """What to keep. `top` is a count, or a share of the scored rows or of their groups."""

    top: int | Fraction | None = None
    min_score: float | None = None
    best_of_group: bool = False


class Choice:
    """The rows that pass `min_score`, then the best of each group, and then the `top` of those.

    Of rows with equal scores, the earlier is kept.
    """

    def __init__(self, db: sqlite3.Connection, scores: Path, rule: Rule) -> None:
        self._db, self._scores = db, scores
        self.unscored = 0
        db.execute(
            "CREATE TABLE rows (path, key, score, merit, group_id, fingerprint, image_column)"
        )
        db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", self._rows())
        db.execute(DISTINCT)
        self.scored, highest = db.execute(
            "SELECT count(), max(score) FROM distinct_rows"
        ).fetchone()
        self._check(rule, highest)
        top = rule.top
        if isinstance(top, Fraction):
            groups = "SELECT count(DISTINCT group_id) FROM distinct_rows"
            total = db.execute(groups).fetchone()[0] if rule.best_of_group else self.scored
            top = math.ceil(top * total)
        db.execute(
            f"CREATE TABLE chosen AS SELECT path, key, score, fingerprint, image_column "
            f"FROM ({BEST_OF_GROUP if rule.best_of_group else PASSING}) "
            "ORDER BY score DESC, row LIMIT :top",
            {"lowest": -math.inf if rule.min_score is None else rule.min_score, "top": top or -1},
        )
        self.count, self.lowest = db.execute("SELECT count(), min(score) FROM chosen").fetchone()

    def by_path(self) -> Iterator[tuple[str, dict[str | None, float]]]:
        """Each chosen path in order, with the scores of its chosen keys. A photo's key is None."""
        rows = self._db.execute("SELECT path, key, score FROM chosen ORDER BY path")
        for path, group in groupby(rows, lambda row: row[0]):
            yield os.fsdecode(path), {key and os.fsdecode(key): score for _, key, score in group}

    def rows(self) -> Iterator[Score]:
        """The chosen rows, in the order of their paths."""
        for path, key, score, mark, column in self._db.execute(
            "SELECT * FROM chosen ORDER BY path"
        ):
            path, key = os.fsdecode(path), key and os.fsdecode(key)
            yield Score(path, score, key=key, fingerprint=mark, image_column=column)

    def rows_by_path(self) -> Iterator[tuple[str, dict[str | None, Score]]]:
        """Each chosen path in order, with its chosen rows by key. A photo's key is None."""
        for path, rows in groupby(self.rows(), lambda row: str(row.path)):
            yield path, {row.key: row for row in rows}

    def containers(self) -> list[str]:
        """The tars and Parquet files that have scored rows, chosen or not."""
        rows = self._db.execute("SELECT DISTINCT path FROM distinct_rows WHERE key IS NOT NULL")
        return [os.fsdecode(path) for (path,) in rows]

    def _rows(self) -> Iterator[tuple[object, ...]]:
        for score in read_scores(self._scores):
            if score.error:
                self.unscored += 1
            else:
                path, key = os.fsencode(str(score.path)), score.key and os.fsencode(score.key)
                content = score.fingerprint, score.image_column
                yield path, key, score.score, merit(score)[0], score.group, *content

    def _check(self, rule: Rule, highest: float | None) -> None:
        if highest is None:
            raise FovealError(f"{self._scores} holds no scores, so there is nothing to select.")
        if rule.min_score is not None and rule.min_score > highest:
            raise FovealError(
                f"Nothing scores {rule.min_score:g}: the highest is {highest:g}. Lower --min-score."
            )
        repeats = "SELECT path, key FROM distinct_rows WHERE gap > ?"
        if names := self._db.execute(repeats, (SAME_SCORE,)).fetchone():
            name = ", key ".join(map(os.fsdecode, filter(None, names)))
            raise FovealError(f"{self._scores} has two different scores for {name}. Delete one.")
        grouped = "SELECT 1 FROM rows WHERE group_id IS NOT NULL"
        if rule.best_of_group and not self._db.execute(grouped).fetchone():
            raise FovealError(
                f"{self._scores} has no groups. Score again with --groups, or drop --best-of-group."
            )
