"""Keeps the scores of `foveal score` on disk, so that it can resume and sort."""

import json
import sqlite3
import time
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import say
from foveal.shards.containers.streams import version_of
from foveal.tools.score.inputs import InputFile
from foveal.tools.score_files.groups import GroupNames
from foveal.tools.score_files.row import Score

SUFFIX = ".foveal-progress"
COMMIT_SECONDS = 0.2  # A commit for each row would cost more than a small model does.
NOT_IN_JSON = ("path", "signature")
WANTED = "wanted CROSS JOIN samples ON source = number"  # CROSS keeps SQLite to the input's order.
INPUT_ORDER = "wanted.rowid, position"


class Row(NamedTuple):
    """A score as the journal keeps it, and as a worker returns it."""

    score: float | None
    error: str | None
    signature: bytes | None
    fields: str  # JSON.


Rows = Iterator[tuple[InputFile, Row | None]]  # None follows a container's last row.


def to_rows(scores: Iterable[tuple[InputFile, Score | None]]) -> Rows:
    return ((source, _to_row(score) if score else None) for source, score in scores)


def _to_row(score: Score) -> Row:
    fields = {k: v for k, v in vars(score).items() if v is not None and k not in NOT_IN_JSON}
    if score.features is not None:
        fields["features"] = b64encode(score.features).decode()
    return Row(score.score, score.error, score.signature, json.dumps(fields))


class Journal:
    """The scores so far, in SQLite, which survives a kill and sorts on disk.

    Args:
        path: The database. With none, it is temporary.
        settings: All that a score depends on, other than its source.
    """

    def __init__(self, path: Path | None, settings: object) -> None:
        self._settings, self._resumes = settings, path is not None
        self._db = sqlite3.connect(path or "", check_same_thread=False)
        self._db.executescript(
            """
            PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS sources (identity TEXT UNIQUE, finished INTEGER DEFAULT 0);
            CREATE TABLE IF NOT EXISTS samples (
                source INTEGER, position INTEGER, score REAL, error TEXT, signature BLOB, row TEXT,
                PRIMARY KEY (source, position)
            ) WITHOUT ROWID;
            CREATE TEMP TABLE wanted (number INTEGER, path BLOB);
            """
        )

    def close(self) -> None:
        self._db.commit()
        self._db.close()

    def unfinished(self, sources: Iterable[InputFile]) -> Iterator[InputFile]:
        """Record every source as wanted, and yield those that lack rows."""
        run = self._db.execute
        for source in sources:
            version = version_of(source.path) if self._resumes else None
            identity = json.dumps([self._settings, source.path, source.image_column, version])
            run("INSERT OR IGNORE INTO sources (identity) VALUES (?)", (identity,))
            query = "SELECT rowid, finished FROM sources WHERE identity = ?"
            source.number, finished = run(query, (identity,)).fetchone()
            path = source.path.encode(errors="surrogatepass")
            run("INSERT INTO wanted VALUES (?, ?)", (source.number, path))
            if not finished:
                if source.is_container:
                    query = "SELECT count(*) FROM samples WHERE source = ?"
                    (source.done,) = run(query, (source.number,)).fetchone()
                yield source

    def add(self, rows: Rows) -> None:
        """Add each source's next rows."""
        run, committed = self._db.execute, time.monotonic()
        for source, row in rows:
            if row:
                values = source.number, source.done, *row
                run("INSERT OR REPLACE INTO samples VALUES (?, ?, ?, ?, ?, ?)", values)
                source.done += 1
            # A file that could not be read is tried again on resuming.
            if row is None or not (source.is_container or row.error):
                run("UPDATE sources SET finished = 1 WHERE rowid = ?", (source.number,))
            if time.monotonic() - committed > COMMIT_SECONDS:
                self._db.commit()
                committed = time.monotonic()
        self._db.commit()

    def outcomes(self) -> Counter[str | None]:
        """How many of the wanted samples have each error. None counts those that have a score."""
        return Counter(dict(self._db.execute(f"SELECT error, count(*) FROM {WANTED} GROUP BY 1")))

    def scores(
        self, *, sort: bool = False, top: int | None = None, groups: GroupNames | None = None
    ) -> Iterator[Score]:
        """The wanted scores, in input order or best first. `groups` are in input order."""
        place = "0" if groups is None else f"row_number() OVER (ORDER BY {INPUT_ORDER}) - 1"
        order = f"score DESC, {INPUT_ORDER}" if sort else INPUT_ORDER
        query = f"SELECT path, signature, row, {place} FROM {WANTED} ORDER BY {order} LIMIT ?"
        for path, signature, row, number in self._db.execute(query, (top or -1,)):
            group = None if groups is None else groups[number]
            name, fields = path.decode(errors="surrogatepass"), json.loads(row)
            if "features" in fields:
                fields["features"] = np.frombuffer(b64decode(fields["features"]), np.float32)
            yield Score(name, **fields, group=group, signature=signature)


@contextmanager
def open_journal(out: Path | None, settings: object) -> Iterator[Journal]:
    """The journal beside the file `out`, or a temporary one. It is deleted once all went well."""
    path = out.with_name(f".{out.name}{SUFFIX}") if out else None
    if path and path.exists():
        say(f"Resuming {out}.")
    try:
        with closing(Journal(path, settings)) as journal:
            yield journal
    except sqlite3.Error as error:
        raise FovealError(f"Cannot keep scores in {path or 'a temporary file'}: {error}.") from None
    if path:
        path.unlink()
