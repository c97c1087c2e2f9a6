"""Keeps the scores of `foveal score` on disk, so that it can resume and sort."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from foveal.tools.scoring.score import Score


class Journal:
    """The scores so far, in SQLite, which survives a kill and sorts on disk.

    With no `path`, the database is temporary.
    """

    def __init__(self, path: Path | None, checkpoint_digest: str) -> None:
        self._checkpoint_digest = checkpoint_digest
        self._db = sqlite3.connect(path or "", isolation_level=None)
        self._db.executescript(
            """
            PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS scores (key TEXT PRIMARY KEY, score REAL, row TEXT);
            CREATE TEMP TABLE wanted (key TEXT);
            """
        )

    def close(self) -> None:
        self._db.close()

    def unscored(self, paths: Iterable[str]) -> Iterator[str]:
        """Record every path as wanted, and yield those that have no score yet."""
        for path in paths:
            key = self._key(path)
            self._db.execute("INSERT INTO wanted VALUES (?)", (key,))
            if not self._db.execute("SELECT 1 FROM scores WHERE key = ?", (key,)).fetchone():
                yield path

    def add(self, score: Score) -> None:
        row = self._key(str(score.path)), score.score, json.dumps(vars(score))
        self._db.execute("INSERT OR REPLACE INTO scores VALUES (?, ?, ?)", row)

    def scores(self, *, sort: bool, top: int | None) -> Iterator[Score]:
        """The wanted paths' scores, in input order or best first."""
        order = "score DESC, wanted.rowid" if sort else "wanted.rowid"
        query = f"SELECT row FROM wanted JOIN scores USING (key) ORDER BY {order} LIMIT ?"
        return (Score(**json.loads(row)) for (row,) in self._db.execute(query, (top or -1,)))

    def _key(self, path: str) -> str:
        """A saved score is reused only for the same checkpoint and an unchanged file."""
        stamp = None
        with suppress(OSError):
            stat = Path(path).stat()
            stamp = stat.st_size, stat.st_mtime_ns
        return json.dumps([self._checkpoint_digest, path, stamp])
