"""`foveal select`: checks the chosen sources, and fills a folder with them whole or not at all."""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from foveal.runtime.errors import FovealError
from foveal.runtime.files import PARTIAL_SUFFIX, delete_lock_file, lock_folder
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.terminal import progress, say, show
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.containers import is_container, is_parquet, is_tar
from foveal.tools.score_files.changes import Changes
from foveal.tools.score_files.reader import ScoredFiles
from foveal.tools.score_files.row import Score
from foveal.tools.select import dataset_cards, writers
from foveal.tools.select.chosen_rows import Choice, Rule
from foveal.tools.select.from_parquet import parquet_items, parquet_rows
from foveal.tools.select.from_photos import Photos
from foveal.tools.select.from_tars import tar_items
from foveal.tools.select.output_layout import Layout
from foveal.tools.select.samples import Item, Wanted

# The selection is written in a hidden folder, which shows while its files are moved out.
STAGING_NAME, MOVING_NAME = f".selection{PARTIAL_SUFFIX}", f"UNFINISHED{PARTIAL_SUFFIX}"


def select_best(scores: Path, rule: Rule, out: Path, form: str | None, allow_changed: bool) -> None:
    """Write the rows that `rule` keeps into `out`, as `form` or else in the form they came in."""
    check_output_folder(out)
    try:
        with closing(sqlite3.connect("")) as db:
            choice = Choice(db, scores, rule)
            sources = _Sources(choice, scores, form, allow_changed)
            sources.check()
            has_tars = any(map(is_tar, choice.containers()))
            with _filling(out) as folder, progress("Selecting", choice.count) as advance:
                sources.write(folder, advance)
    except sqlite3.Error as error:
        raise FovealError(
            f"Cannot sort the scores in a temporary file: {error}. "
            "Set TMPDIR to a folder with more space."
        ) from None
    if choice.unscored:
        note = " A chosen sample keeps all the files that have its key." if has_tars else ""
        say(f"Did not rank {pluralize(choice.unscored, 'row')} with no score.{note}")
    end = f", down to {choice.lowest:g}" if rule.rank_by == "score" else f", by {rule.rank_by}"
    show(f"Wrote {choice.count:,} of {choice.scored:,} to {out}{end}.")


class _Sources:
    """The photos and containers that hold the chosen rows."""

    def __init__(self, choice: Choice, scores: Path, form: str | None, allow_changed: bool) -> None:
        self._choice, self._scores, self._form = choice, scores, form
        self._files, self._changes = ScoredFiles(scores), Changes(scores, allow_changed)
        self._layout = Layout(list(map(self._files.resolve, choice.containers())))

    def check(self) -> None:
        """Refuse what is gone or has changed. Samples are checked later, as they are read."""
        gone = []
        for name, rows in self._choice.rows_by_path():
            self._check_kind(path := self._files.resolve(name), rows)
            if "://" not in path and not os.path.isfile(path):  # noqa: PTH113 - a Path is slow to make
                gone.append(path)
        if gone:
            advice = "Run this in the folder where `foveal score` ran"
            if Path(gone[0]).is_absolute():  # Then the current folder is not the cause.
                advice = "If the files have moved, link their old folder to the new one"
            raise FovealError(
                f"Cannot find {pluralize(len(gone), 'chosen file')} ({summarize_names(gone)}). "
                f"{advice}, or score again."
            )
        self._changes.check_files(self._choice.rows())

    def write(self, folder: Path, advance: Callable[[int], None]) -> None:
        def counted(items: Iterable[Item]) -> Iterator[Item]:
            for item in items:
                yield item
                advance(1)

        photos = Photos(map(self._files.resolve, self._choice.folders()))
        for path, rows in self._choice.rows_by_path():
            if None in rows:
                photos.add(self._files.resolve(path), (path, rows[None].score))
        # These are lazy, so each reads its sources only if the form needs it.
        from_photos = counted(photos.items())
        from_tars = counted(item for tar in self._wanted(is_tar) for item in tar_items(tar, folder))
        from_parquet = counted(chain.from_iterable(map(parquet_items, self._wanted(is_parquet))))
        if self._form == "tars":
            writers.write_tars(chain(from_photos, from_tars, from_parquet), folder)
        elif self._form == "parquet":
            self._write_tables(folder, advance)
            writers.write_parquet(chain(from_photos, from_tars), folder)
        elif self._form:
            photos.copy(folder, advance, as_links=self._form == "links")
            writers.write_files(chain(from_tars, from_parquet), folder)
        else:
            photos.copy(folder, advance, as_links=False)
            self._write_tables(folder, advance)
            if next(self._wanted(is_tar), None):
                writers.write_tars(from_tars, folder)

    def _write_tables(self, folder: Path, advance: Callable[[int], None]) -> None:
        """Each Parquet file keeps its own name, since a name or a folder may give a split."""

        def batches(table: Wanted) -> Iterator[Any]:
            for batch, rows in parquet_rows(table):
                yield batch
                advance(len(rows))

        names = []
        for table in self._wanted(is_parquet):
            names.append(self._layout.file(table.path))
            writers.write_batches(batches(table), folder / names[-1])
        if names and self._layout.card:
            dataset_cards.copy_card(self._layout.card, names, folder)

    def _wanted(self, is_kind: Callable[[str], bool]) -> Iterator[Wanted]:
        for name, rows in self._choice.rows_by_path():
            if is_kind(name):
                path = self._files.resolve(name)
                yield Wanted(name, path, rows, self._layout, self._changes)  # type: ignore[arg-type]

    def _check_kind(self, path: str, keys: dict[str | None, Score]) -> None:
        if None in keys and is_container(path):
            raise FovealError(f"{self._scores} gives no `key` for a sample of {path}. Score again.")
        if not is_container(path) and list(keys) != [None]:
            raise FovealError(
                f"{self._scores} gives a `key` for {path}, which is no tar or Parquet."
            )
        if not is_container(path) and "://" in path:
            raise FovealError(f"{path} is no tar or Parquet. Download it, and score the copy.")
        if self._form == "links" and is_container(path):
            raise FovealError(f"Only photos on a disk can be linked, not {path}. Use --as files.")


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """Yield a folder whose content moves into `out` once it is complete."""
    staging, moving, moved = out / STAGING_NAME, out / MOVING_NAME, []
    with lock_folder(out):
        check_output_folder(out)  # Another command may have filled it meanwhile.
        try:
            for left_by_a_kill in staging, moving:
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            staging.mkdir()
            yield staging
            staging.rename(moving)
            for name in os.listdir(moving):  # noqa: PTH208 - a Path is slow to make
                moved.append(name)
                (moving / name).rename(out / name)
        except BaseException:
            for name in moved:
                if os.path.lexists(out / name):
                    (out / name).rename(moving / name)
            raise
        finally:
            for folder in staging, moving:
                shutil.rmtree(folder, ignore_errors=True)
        delete_lock_file(out)
