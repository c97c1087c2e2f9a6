"""Parses the text of a cell: a heading, or a number in any usual spelling."""

import math
import re
import unicodedata

PHOTO_HEADING = r"path|(image|img|photo|picture|pic|(source )?file)s?"
PHOTO_HEADING += r" ?(id|num|number|no|name|path|file|file ?name)?"
# The hyphen is a sign in `vote_-1`, and a separator in `vote-1`.
NUMBERED = re.compile(r"(\D*?)((?:(?<![^\W_])-)?\d+(?:\.\d+)?)(\D*)")
BLANKS = {"", "-", "na", "n/a", "nan", "null", "none", "#n/a", "#div/0!", "#value!", "#ref!"}
UNCALCULATED = "#UNCALCULATED"  # Replaces a formula that has no saved result.
NUMBER = re.compile(r"(?a)[-+]?(?=\.?\d)(\d*|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?(e[-+]?\d+)?")
WITH_UNIT = re.compile(r"([^/]{0,40}?\d) ?(?:(%)|(?:/|out of|of) ?(\d{1,9}))? ?(?:stars?|[★⭐*])?")
SWAP_MARKS = str.maketrans(".,", ",.")


def plain(heading: str) -> str:
    """A heading as lower-case words, so that `Image_ID` and `imageId` are both `image id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))


def split_unit(cell: str) -> tuple[str, int | None]:
    """The number in `★★★★☆`, `4/5`, `4 stars` or `80%`, and the highest that it could be."""
    text = " ".join(cell.lower().replace("\N{VARIATION SELECTOR-16}", "").split())
    if text and (stars := re.fullmatch(r"([★⭐*]*)(½?)(☆*)", text.replace(" ", ""))):
        return f"{len(stars[1]) * 10 + len(stars[2]) * 5}e-1", stars.end() if stars[3] else None
    if match := WITH_UNIT.fullmatch(text):
        return match[1], 100 if match[2] else int(match[3]) if match[3] else None
    return text, None


def to_number(cell: str, decimal: str) -> float | None:
    """NaN for a blank, and None for what is not a number when written with this decimal mark."""
    text = cell if cell.replace(".", "").isdigit() else split_unit(cell)[0]
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if not NUMBER.fullmatch(text := text.translate(SWAP_MARKS) if decimal == "comma" else text):
        return math.nan if text in BLANKS else None
    number = float(text.replace(",", "").replace(" ", "").replace("'", ""))
    return number if abs(number) < 1e15 else None  # Past this a float holds no whole counts.


def is_number(cell: str) -> bool:
    return to_number(cell, "point") is not None or to_number(cell, "comma") is not None
