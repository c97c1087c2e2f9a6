"""Reads the splits that a table gives."""

from foveal.pipeline.datasets.columns import named_column, only_column
from foveal.pipeline.datasets.table import Table, plain

COLUMN_PROTOCOL = "the table's split column"
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "holdout"), "test"),
}
OFFICIAL_CODES = {"": "train", "0": "train", "1": "val", "2": "test"}


def find_split_column(table: Table, name: str | None) -> int | None:
    """The column called `split`, else one that holds mostly words such as train and test."""
    if name:
        return named_column(table, name, "--split-column")
    headings = list(enumerate(map(plain, table.header)))
    named = [n for n, heading in headings if heading in ("split", "official split")]
    named = [column for column in named if any(table.column(column))]
    candidates = named or [n for n, _ in headings if _holds_splits(table.sample(n))]
    return only_column(table, candidates, "--split-column") if candidates else None


def read_splits(table: Table, column: int) -> list[str]:
    # Elsewhere a 1 may as well mean test, or a fold.
    codes = OFFICIAL_CODES if plain(table.header[column]) == "official split" else {}
    words = SPLIT_WORDS | codes
    cells = table.column(column)
    splits = {cell: words.get(cell.lower().removesuffix(".0"), "") for cell in set(cells)}
    if not all(splits.values()):
        row = next(row for row, cell in enumerate(cells) if not splits[cell])
        raise table.fault(row, column, "is not a split. Write train, val or test.")
    return [splits[cell] for cell in cells]


def _holds_splits(cells: list[str]) -> bool:
    return 2 * sum(cell.lower() in SPLIT_WORDS for cell in cells) > len(cells)
