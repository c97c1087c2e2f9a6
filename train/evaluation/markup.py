"""Lays figures out as Markdown and LaTeX tables, in which users' text stays text."""

import re
from collections.abc import Sequence

from foveal.runtime.text import printable

Lines = Sequence[Sequence[str]]

# An underscore within a word is plain text in Markdown.
MARKDOWN_MARKS = re.compile(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)")
LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # These two would be read as options of the line break before them.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}
MINUS = re.compile(r"(?<![^ (])-(?=\d)")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:z.3f}"


def span(interval: Sequence[float] | None) -> str:
    return "-" if interval is None else " to ".join(map(number, interval))


def figure(value: float | None, sd: float | None, interval: Sequence[float] | None) -> str:
    """A value, its standard deviation between repeats and its interval, where it has them."""
    spread = "" if sd is None else f" ± {number(sd)}"
    return number(value) + spread + (f" ({span(interval)})" if interval else "")


def escape_markdown(text: str) -> str:
    return MARKDOWN_MARKS.sub(r"\\\g<0>", printable(text))


def escape_latex(text: str) -> str:
    return MINUS.sub("$-$", printable(text).translate(str.maketrans(LATEX)))


def markdown_table(header: Sequence[str], rows: Lines) -> str:
    """A table of cells that are already Markdown."""
    lines = header, ["---"] * len(header), *rows
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def latex_table(header: Sequence[str], *sections: Lines) -> str:
    """A tabular of plain text that needs no package, with a rule around each section."""

    def section(rows: Lines) -> str:
        return "".join(" & ".join(map(escape_latex, row)) + " \\\\\n" for row in rows) + "\\hline\n"

    body = "".join(map(section, filter(None, [[header], *sections])))
    return f"\\begin{{tabular}}{{{'l' * len(header)}}}\n\\hline\n{body}\\end{{tabular}}\n"
