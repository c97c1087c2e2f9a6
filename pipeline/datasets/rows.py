"""Tracks every row of a label table: each is kept, or skipped with a reason."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foveal.pipeline.datasets.dataset import Dataset, Protocol
from foveal.pipeline.datasets.splits import FILES_PROTOCOL, given_splits
from foveal.pipeline.datasets.table import LabelTable
from foveal.runtime.errors import FovealError
from foveal.runtime.tables.cells import BLANKS, is_number
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.labels import Floats, Labels, Rows, Scale, Skip
from foveal.shards.splits import SPLITS, Proportions, hash_splits

OUTSIDE = re.compile(r"[/\\]|(~\w*|\.\.|[A-Za-z]\w*:)[/\\]")
MEAN = r"((score|rating|vote)s? )?(mean|avg|average|mos)( (score|rating|vote|star)s?)?"
NO_ROW = "The labels have no row for"


def no_row_notes(photos: list[str], files: Iterable[str]) -> list[str]:
    unused = set(photos).difference(files)
    return [f"{NO_ROW} {pluralize(len(unused), 'photo')}, such as {min(unused)}."] if unused else []


def differs(stated: Floats, means: Floats) -> NDArray[np.bool_]:
    """Where stated means are further from the computed ones than rounding explains."""
    return np.abs(stated - means) > (0.051 if np.nansum(stated % 1) else 0.501)


def is_mean(stated: Floats, means: Floats) -> bool:
    """Whether they agree, apart from the few stale rows that real tables have."""
    wrong, compared = differs(stated, means).sum(), np.isfinite(stated - means).sum()
    return bool(wrong < compared and wrong <= max(1, compared / 5))


class LabelRows:
    """The rows still in use. `table`, `ids`, `files`, `scores` and `votes` shrink together."""

    def __init__(self, table: LabelTable, ids: list[str], files: list[str]) -> None:
        """A row's file is empty where its photo was not found."""
        self.source, self.table, self.ids, self.files = table.source, table, ids, files
        self.scores: Floats = np.full(len(ids), np.nan)
        self.votes: Floats = np.zeros((len(ids), 0))
        self.skipped: list[Skip] = []
        self.notes: list[str] = []
        self.unrated_files: dict[str, str] = {}

    def skip(self, rows: ArrayLike, reason: str, suffix: str | None = None) -> None:
        """Drop the masked rows. Each skip names its line or, with `suffix`, the expected file."""
        for row in np.flatnonzero(mask := np.asarray(rows, dtype=bool)).tolist():
            self.unrated_files[self.ids[row]] = self.files[row]
            if OUTSIDE.match(name := self.ids[row]):  # The store keeps skips, but no private path.
                name = ".../" + re.split(r"[/\\]", name)[-1]
            expected = name and suffix is not None and name + suffix
            self.skipped.append(Skip(name, expected or self.table.place(row, private=True), reason))
        if not (kept := ~mask).all():
            keep = kept.tolist()
            self.ids, self.files = list(compress(self.ids, keep)), list(compress(self.files, keep))
            self.table = self.table.take(kept)
            self.scores, self.votes = self.scores[kept], self.votes[kept]

    def skip_missing(self, photos: list[str], suffix: str = "") -> None:
        """Skip rows with no photo. Call it first, so that a row of totals is never a label."""
        stored = set(self.source.stored_ids)
        missing = [not f and i not in stored for i, f in zip(self.ids, self.files, strict=True)]
        if all(missing):
            names = summarize_names([repr(name[:60]) for name in self.ids[:3]])
            problem = f"No photo in {self.table} is under {self.source.root}: looked for {names}"
            advice = "Check the photos' folder and --photo-column."
            raise FovealError(f"{problem} among {len(photos):,}. {advice}")
        self.notes += no_row_notes(photos, self.files)
        self.skip(missing, "missing", suffix)

    def count_votes(self, scale: Scale, columns: list[int], votes: Floats) -> None:
        """Take the rows' histograms, and their means as scores."""
        self.table.refuse(votes < 0, columns, "is below zero. Write a count of votes.")
        blank = np.isnan(votes)
        if blank[~blank.all(axis=1)].any() and not (votes == 0).any():  # As in a pivot table.
            self.notes.append("Took empty cells as 0 votes, since the table has no zeros.")
            blank[:] = False
        self.votes = np.nan_to_num(votes)
        voted = self.votes.any(axis=1)
        self.scores[voted] = scale.mean(self.votes[voted])
        self.skip(np.logical_and(voted, blank.any(axis=1)), "incomplete votes")

    def stated_means(self, columns: Sequence[int]) -> dict[int, Floats]:
        """The values of those of the columns that hold numbers."""
        samples = {n: set(map(str.lower, self.table.sample(n))) - BLANKS for n in columns}
        numeric = [column for column in columns if any(map(is_number, samples[column]))]
        return {column: self.table.numbers([column])[:, 0] for column in numeric}

    def check_means(self, columns: Sequence[int], advice: str) -> None:
        """Stop if one of these columns holds numbers that are not the rows' scores."""
        for column, stated in self.stated_means(columns).items():
            if not is_mean(stated, self.scores):
                problem = f"is not the mean of the votes. {advice}"
                self.table.refuse(differs(stated, self.scores), [column], problem)

    def first_rows(self) -> Rows:
        """For each row, the first row of its photo."""
        if len(set(self.ids)) == len(self.ids):
            return np.arange(len(self.ids))
        firsts: dict[str, int] = {}
        return np.fromiter(map(firsts.setdefault, self.ids, range(len(self.ids))), np.intp)

    def to_dataset(
        self,
        scale: Scale,
        proportions: Proportions,
        protocol: Protocol,
        splits: list[str] | None = None,
    ) -> Dataset:
        """Keep each photo's first row. Without `splits`, use the table's, or else a hash."""
        if splits is None and (given := given_splits(self.table)):
            (splits, protocol), proportions = given, (0, 0, 0)
            present = {*splits, "val"} if self.source.val_share else set(splits)
            absent = [split for split in SPLITS if split not in present]
            # If this file is one split, the other label files hold the rest.
            is_one_split = protocol is FILES_PROTOCOL and len(self.table.paths) == 1
            if absent and not is_one_split and self.source.dataset != "ava":
                advice = " To draw val from train, give --val-share 10%." if "val" in absent else ""
                self.notes.append(f"The labels put no photo in {' or '.join(absent)}.{advice}")
        splits, firsts = splits or hash_splits(self.ids, proportions), self.first_rows()
        repeated = firsts != np.arange(len(firsts))
        if clashes := [int(n) for n in np.flatnonzero(repeated) if splits[n] != splits[firsts[n]]]:
            row, names = clashes[0], list(dict.fromkeys(self.ids[n] for n in clashes))
            raise FovealError(
                f"The labels give a second split to {pluralize(len(names), 'photo')}: "
                f"{summarize_names(names, 5)}. The first is in {splits[firsts[row]]} "
                f"({self.table.place(firsts[row])}) and in {splits[row]} "
                f"({self.table.place(row)}). Keep each photo in one split."
            )
        self.skip(repeated, "repeated id")
        splits = list(compress(splits, (~repeated).tolist()))
        self._keep_stored_photos()
        splits += ["train"] * (len(self.ids) - len(splits))  # The store knows their real splits.
        labels = Labels(self.ids, splits, self.scores, self.votes)
        dataset = Dataset(scale, labels, self.files, self.skipped, protocol, self.notes)
        return replace(dataset, proportions=proportions, tables=self.table.paths)

    def _keep_stored_photos(self) -> None:
        """A stored photo whose row gives no label stays, without one."""
        kept = self.unrated_files.keys() & self.source.stored_ids
        kept.difference_update(self.ids if kept else ())
        if ids := sorted(kept):
            count = pluralize(len(ids), "stored photo")
            self.notes.append(f"Kept {count} with no label: {summarize_names(ids)}.")
            self.skipped = [skip for skip in self.skipped if skip.id not in kept]
            self.ids = self.ids + ids
            self.files = self.files + [self.unrated_files[i] for i in ids]
            self.scores = np.pad(self.scores, (0, len(ids)), constant_values=np.nan)
            self.votes = np.pad(self.votes, ((0, len(ids)), (0, 0)))
