"""Escapes users' text for terminals, shell commands and spreadsheets."""

import csv
import io
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

# Controls, line breaks, changes of direction, and stand-ins for bytes that are not UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A spreadsheet would run it. Leading apostrophes count too, so that escaping can be undone.
FORMULA = re.compile(r"'*[=+\-@\t\r]")


def printable(text: str) -> str:
    """Escape the characters that a terminal would interpret, or cannot encode."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def command(*words: object) -> str:
    """A command line that is safe to paste into a shell, which on Windows is PowerShell."""
    quote = powershell_quote if sys.platform == "win32" else shlex.quote
    return " ".join(quote(str(word)) for word in words)


def powershell_quote(word: str) -> str:
    # PowerShell splits a bare word such as -a.jpg at its dot.
    if re.fullmatch(r"(--)?[\w./\\][\w./:\\=-]*", word, re.ASCII):
        return word
    # PowerShell also ends a string at a curly quote.
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summarize_names(names: Sequence[str], shown: int = 3) -> str:
    """The first few names, as in "a, b, c and 12 more"."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """CSV text, with an apostrophe before any cell that a spreadsheet would run as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    # File names can hold bytes that are not UTF-8.
    cell = cell.encode(errors="backslashreplace").decode()
    return f"'{cell}" if FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """The text that `as_csv` wrote as this cell."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell
