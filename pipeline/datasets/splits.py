"""Reads the splits that a table gives, in a column or in the names of its files."""

import re
from collections.abc import Sequence
from dataclasses import replace

from foveal.pipeline.datasets.dataset import Dataset, Protocol
from foveal.pipeline.datasets.table import LabelTable
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location
from foveal.runtime.tables.cells import plain, to_number
from foveal.shards.manifest import SplitSource
from foveal.shards.splits import hash_splits

WORDS = dict.fromkeys(("train", "training", "trn"), "train")
WORDS |= dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val")
WORDS |= dict.fromkeys(("test", "testing", "tst", "holdout"), "test")
OFFICIAL_PROTOCOL = Protocol(SplitSource.OFFICIAL_LIST, "AVA's official test list")
COLUMN_PROTOCOL = Protocol(SplitSource.TABLE, "the table's split column")
FILES_PROTOCOL = Protocol(SplitSource.TABLE, "the label files' names")
CODES_ADVICE = "Give the codes, as in --split-codes 0=train,1=val,2=test, or --split-column none."


def given_splits(table: LabelTable) -> tuple[list[str], Protocol] | None:
    """Each row's split and the protocol, or None if the table gives no splits."""
    name, codes = table.source.split_column, table.source.split_codes
    samples = enumerate(map(table.sample, range(len(table.header))))
    worded = [n for n, cells in samples if 2 * sum(c.lower() in WORDS for c in cells) > len(cells)]
    columns = list(filter(table.sample, table.matching("(official )?split"))) or worded
    if name == "none" or not (name or codes or columns):
        return _splits_by_file(table)
    column = table.named(name, "--split-column") if name else table.only(columns, "--split-column")
    official = column in table.matching("official split")  # Elsewhere 1 may mean test, or a fold.
    words = WORDS | ({"": "train", "0": "train", "1": "val", "2": "test"} if official else {})
    pairs = (pair.rpartition("=") for pair in (codes or "").lower().split(","))
    words |= {code.strip(): WORDS.get(word.strip(), "") for code, _, word in pairs if word}
    splits = [words.get(cell.lower().removesuffix(".0"), "") for cell in table.column(column)]
    table.refuse([not s for s in splits], [column], f"is not train, val or test. {CODES_ADVICE}")
    is_avas = official and table.source.dataset == "ava"
    return splits, OFFICIAL_PROTOCOL if is_avas else COLUMN_PROTOCOL


def _splits_by_file(table: LabelTable) -> tuple[list[str], Protocol] | None:
    paths: Sequence[Location] = table.paths
    if len(paths) == 1 and table.source.labels:  # Scores may be one split, and pairs another.
        paths = table.source.labels
    # Files of one name, such as train/labels.csv and test/labels.csv, differ by their folders.
    alike = len({path.name for path in paths}) == 1
    names = {path: plain((path.parent if alike else path).name) for path in paths}
    named = {p: {WORDS[w] for w in re.findall("[a-z]+", names[p]) if w in WORDS} for p in paths}
    if len(paths) == 1 or not any(map(named.get, table.paths)):
        return None
    if unclear := [path for path, words in named.items() if len(words) != 1]:
        raise FovealError(f"Which split is {unclear[0]}? Put train, val or test in its name.")
    splits = [min(named[path]) for path in table.paths]
    return [splits[index] for index in table.origins[:, 0]], FILES_PROTOCOL


def draw_validation(dataset: Dataset, share: str) -> Dataset:
    """Move a share of the training photos, such as `10%` or `0.1`, to a validation split."""
    part = (to_number(share, "point") or 0) / (100 if "%" in share else 1)
    if not 0 < part < 1:
        raise FovealError(f"--val-share {share!r} is not a share. Write it like 10% or 0.1.")
    labels, proportions = dataset.labels, (1 - part, part, 0)
    if any(dataset.proportions) or "val" in labels.splits:
        raise FovealError(
            f"The splits ({dataset.protocol.text}) already have validation photos. "
            "Leave out --val-share or, if the store has it, give --val-share ''."
        )
    drawn = zip(labels.splits, hash_splits(labels.ids, proportions), strict=True)
    splits = [old if old == "test" else new for old, new in drawn]
    return replace(dataset, labels=replace(labels, splits=splits), proportions=proportions)
