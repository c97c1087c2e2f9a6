"""Checks that the photos which a file of scores names are still those that were scored."""

import io
import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import warn
from foveal.runtime.text import summarize_names
from foveal.runtime.threads import core_count, in_batches, map_ahead
from foveal.tools.score_files.reader import ScoredFiles
from foveal.tools.score_files.row import Score

SAME_TIME_SECONDS = 2  # Some file systems round times by this much.
ROWS_PER_TASK = 16
# How far a CPU's int8 and a GPU may differ on a photo, on a scale that ends at 1, at 10 or higher.
SAME_SCORE = {1: 0.05, 10: 0.2, math.inf: 2}


def disagree(one: Score, other: Score) -> bool:
    """Whether two rows of one model for one name are about different pictures."""
    if one.fingerprint and other.fingerprint:
        return one.fingerprint != other.fingerprint
    low, high = sorted((one.score or 0, other.score or 0))
    return high - low > next(gap for end, gap in SAME_SCORE.items() if max(high, -low) <= end)


def check_agree(one: Score, other: Score, scores: Path) -> None:
    if disagree(one, other):
        name = ", key ".join(filter(None, (one.path, one.key)))
        raise FovealError(f"{scores} has two different scores for {name}. Delete one.")


class Changes:
    """Compares rows with their photos: by fingerprint or, for a row with none, by the file's time.

    A file that is gone or unreadable does not count. With `allow`, a change is only warned of.
    """

    def __init__(self, scores: Path, allow: bool = False) -> None:
        self._scores, self._allow = scores, allow
        self._files, self._written = ScoredFiles(scores), scores.stat().st_mtime

    def check_files(self, rows: Iterable[Score]) -> None:
        """Stop if a row's file has changed. A sample also needs `check_sample`, once it is read."""

        def changed(batch: list[Score]) -> list[str]:
            return [str(row.path) for row in batch if self.has_changed(row)]

        threads = core_count()
        batches = map_ahead(changed, in_batches(rows, ROWS_PER_TASK), threads, 2 * threads)
        self._stop(list(dict.fromkeys(chain.from_iterable(batches))))

    def check_sample(self, row: Score, image: bytes) -> None:
        """Stop if this image from a tar or a Parquet file is not the one that was scored."""
        if row.fingerprint and self.has_changed(row, image):
            self._stop([f"{row.key} in {row.path}"])

    def has_changed(self, row: Score, image: bytes | None = None) -> bool:
        """A sample with a fingerprint passes until its `image` is given."""
        if row.fingerprint and row.key is not None:
            return image is not None and fingerprint(io.BytesIO(image)) != row.fingerprint
        path = self._files.resolve(str(row.path))
        if not os.path.isfile(path):  # noqa: PTH113 - it never raises
            return False
        with suppress(OSError):
            if not row.fingerprint:
                # A time in the future comes from a wrong clock, and tells nothing.
                return self._written + SAME_TIME_SECONDS < Path(path).stat().st_mtime <= time.time()
            with open(path, "rb") as file:  # noqa: PTH123 - a Path is slow to make
                return fingerprint(file) != row.fingerprint
        return False

    def _stop(self, names: list[str]) -> None:
        problem = f"{summarize_names(names)} changed after {self._scores} was written."
        if names and not self._allow:
            raise FovealError(
                f"{problem} Score again or, to keep the old scores, add --allow-changed."
            )
        if names:
            warn(problem)
