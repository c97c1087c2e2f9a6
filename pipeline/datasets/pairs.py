"""Recognises a table of pairs, and reads which photo won each row."""

import posixpath
import re
from dataclasses import replace

import numpy as np

from foveal.pipeline.datasets.table import LabelTable
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.photo_formats import is_photo
from foveal.runtime.tables.cells import BLANKS, PHOTO_HEADING, is_number, plain
from foveal.runtime.tables.formats import SAMPLE_ROWS
from foveal.runtime.tables.photo_matching import clean_path
from foveal.shards.labels import Floats

SIDE = "(a|b|left|right|first|second|loser|opponent)"
WON, LOST = "winner|winning|chosen|preferred|better|best", "loser|losing|rejected|worse|other"
MARK = f"({SIDE}|[012]|{WON}|{LOST})"
PHOTO = f"({PHOTO_HEADING}|jpg)"
MARKED = f"{MARK} ?{PHOTO}|{PHOTO} ?{MARK}( u?id| name| path)?"
WINS = "winner|wins?|won|preferred|preference|choice|chosen|better"
ABOUT_WINNER = f"(.* )?({WINS})( .*)?"
# Any other word may change the meaning, as in `not_chosen` and `left_wins`.
NEUTRAL = f"{PHOTO}|which|is|was|the|one|side|my|your|user|human|rater|overall|u?id|name"
WINNER = f"(({NEUTRAL}) )*({WINS})( ({NEUTRAL}))*"
YES_OR_NO = "(is|was) .*|(.* )?(wins?|won)"  # Under these, a 1 may mean yes and not a side.
RESULT = "label|result|outcome|vote|verdict"
LOSSES = "(.* )?(loss|losses|lost|against)( .*)?"
# A side's column has only known words, so `a_loses` and `rank_a` are not taken for its votes.
VOTES = f"{WINS}|votes?|count|num|n|label|share|prob|probability|p"
FILLER = "for|of|is|image|img|photo|model"
TIE = "ties?|tied|draws?|equal|both|neither"
TIE_CELL = re.compile(rf"({TIE})( bothbad| both \w+)?|same|=")
SKIPS = "skip", "skipped"
SIDES = (("a", "b"), ("left", "right"), ("first", "second"), ("1", "2"), ("0", "1"))
SHARES = {"a": 1, "tie": 0.5, "b": 0, "skip": np.nan}  # Of the first photo.
FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
COLUMNS_ADVICE = "Give --pair-columns as WINNER,LOSER or A,B,WINNER or A,B,VOTES_A,VOTES_B."


def compares_pairs(table: LabelTable, photos: list[str]) -> bool:
    """Whether each row is about two photos. A contest's `winner` beside one photo is no pair."""
    source = table.source
    if given := source.pair_columns:
        return len(source.labels) < 2 or table.has_headings(map(plain, given.split(",")))
    naming = _naming_columns(table, photos)
    return len(_sides(table, naming)) > 1 or (len(naming) > 1 and not source.photo_column)


def read_votes(table: LabelTable, photos: list[str]) -> tuple[list[int], Floats]:
    """The columns that were read, the two of photos first, and each row's (rows, 2) votes."""
    if given := table.source.pair_columns:
        if not 2 <= len(set(columns := table.listed(given, "--pair-columns"))) == len(columns) <= 4:
            raise FovealError(COLUMNS_ADVICE)
    else:
        columns = _find_columns(table, photos)
    ties = table.matching(f"(({VOTES}|{FILLER}) )*({TIE})( ({VOTES}))*")
    tied = np.nan_to_num(_counts(table, ties)).sum(axis=1, keepdims=True)
    if len(columns) == 4:
        votes = _counts(table, columns[2:])
        table.refuse(np.isnan(votes) & (votes[:, ::-1] > 0), columns[2:], "is no count. Write 0.")
        return columns + ties, np.nan_to_num(votes) + tied / 2
    counts = table.matching("(n |num )?(count|votes|wins|times)")[:1]
    shares = _first_shares(table, columns) if len(columns) == 3 else np.ones(len(tied))
    table.refuse(tied > 1, ties[:1], f"counts ties, but no columns count wins. {COLUMNS_ADVICE}")
    shares[tied[:, 0] > 0] = 0.5
    if len(columns) == 2:
        _apply_ties_and_skips(table, columns, shares)
    votes = np.c_[shares, 1 - shares] * _counts(table, counts).prod(axis=1, keepdims=True)
    return columns + ties + counts, np.nan_to_num(votes)


def _apply_ties_and_skips(table: LabelTable, pair: list[int], shares: Floats) -> None:
    """Beside `winner` and `loser`, a column such as `result` may say that nobody won."""
    for column in {*table.matching(f"{RESULT}|{WINNER}")} - {*pair}:
        keys = list(map(_code, table.column(column)))
        shares[[bool(TIE_CELL.fullmatch(key)) for key in keys]] = 0.5
        shares[np.isin(keys, SKIPS)] = np.nan


def _sides(table: LabelTable, naming: list[int]) -> list[int]:
    sides = {*table.matching(MARKED), *set(table.matching(MARK)).intersection(naming)}
    if winners := table.matching(ABOUT_WINNER):
        # Photos that go by number can be told only by their headings.
        ids = table.matching(f"{SIDE}( id)?|(id|item) ?{MARK}")
        sides.update(naming, [*ids, *winners] if ids else ())
    return sorted(sides)


def _find_columns(table: LabelTable, photos: list[str]) -> list[int]:
    """The columns that --pair-columns would name, where the headings leave no doubt."""
    naming = _naming_columns(table, photos)
    won, lost = (table.matching(f"({PHOTO} )?({r})( {PHOTO})?( u?id)?") for r in (WON, LOST))
    about_winner = set(table.matching(ABOUT_WINNER))
    # A third photo may be a reference, and each photo may have both a file and an id.
    sides = [n for n in _sides(table, naming) if n not in (*won, *about_winner)]
    marked = table.matching(MARKED)
    candidates = [n for n in sides if n in naming], sides, [n for n in sides if n in marked]
    for pair in (each for each in candidates if len(each) == 2):
        votes = [_votes_for(table, pair, side) for side in (0, 1)]
        if len(votes[0]) == len(votes[1]) == 1:
            return pair + votes[0] + votes[1]
        verdicts = {*table.matching(f"{WINNER}|{RESULT}"), *won, *votes[0], *votes[1]} - {*pair}
        unclear = about_winner - verdicts - {*pair}
        if len(verdicts) == 1 and not unclear:
            return [*pair, *verdicts]
    if len(won) == len(lost) == 1 and not table.matching(LOSSES):
        votes = [_votes_for(table, won + lost, side) for side in (0, 1)]
        return won + lost + (votes[0] + votes[1] if len(votes[0]) == len(votes[1]) == 1 else [])
    problem = f"{table} names two photos in a row, but its headings do not say which one won."
    alone = "" if sides[1:] else " If each label is about one alone, name it with --photo-column."
    raise FovealError(f"{problem} {COLUMNS_ADVICE}{alone}")


def _marks(table: LabelTable, pair: list[int]) -> tuple[str, ...]:
    """What tells the two headings apart, such as `a` and `b` in `photo_a` and `photo_b`."""
    first, second = (re.findall(r"[^\W\d]+|\d+", plain(table.header[n])) for n in pair[:2])
    shared = set(first).intersection(second)
    return tuple(" ".join(w for w in words if w not in shared) for words in (first, second))


def _votes_for(table: LabelTable, pair: list[int], side: int) -> list[int]:
    """The columns with a heading such as `votes_a` or `left_wins`."""
    if not (mark := _marks(table, pair)[side]):
        return []
    known = f"({VOTES}|{FILLER})"
    columns = table.matching(f"({known} )*({known} ?)?{mark}( {known})*")
    voting = table.matching(rf"(.* )?({VOTES})([ \d].*)?")
    return [column for column in columns if column in voting and column not in pair[:2]]


def _counts(table: LabelTable, columns: list[int]) -> Floats:
    """(rows, columns) numbers, with yes and no as 1 and 0."""
    flat = [FLAGS.get(cell.strip().lower(), cell) for cell in map(str, table.grid[:, columns].flat)]
    grid = table.grid.copy()
    grid[:, columns] = np.array(flat, object).reshape(len(grid), len(columns))
    counts = replace(table, grid=grid).numbers(columns, "--pair-columns")
    table.refuse(counts < 0, columns, "is below zero. Write a count of votes.")
    return counts


def _first_shares(table: LabelTable, columns: list[int]) -> Floats:
    """The first photo's share of each row, from a column of shares, of sides or of names."""
    verdict, codes = columns[2], table.source.winner_codes
    for side in () if codes else (0, 1):
        if verdict in _votes_for(table, columns, side):
            shares = _counts(table, [verdict])[:, 0]
            table.refuse(shares > 1, [verdict], f"is not a share from 0 to 1. {COLUMNS_ADVICE}")
            return 1 - shares if side else shares

    firsts, seconds, cells = map(table.column, columns)
    words = _side_words(table, columns)
    blank = dict.fromkeys(map(_code, [*BLANKS, *SKIPS]), np.nan)
    keys = list(map(_code, cells))
    # Here -1 marks a cell that does not fit the reading.
    other = [0.5 if TIE_CELL.fullmatch(key) else blank.get(key, -1) for key in keys]
    as_sides = np.array(list(map(words.get, keys, other)), float)
    as_names = np.array(list(map(_share_by_name, firsts, seconds, cells, other)), float)
    advice = "Say what the cells mean, as in --winner-codes 1=a,0=b,2=tie."
    best, rival = sorted([as_sides, as_names], key=lambda shares: (shares < 0).sum())
    table.refuse(best < 0, [verdict], f"names neither photo, nor a side or a tie. {advice}")
    if not codes and not (rival < 0).any():
        table.refuse(np.abs(best - rival) > 0, [verdict], f"may be a photo or a side. {advice}")
    return best


def _code(cell: str) -> str:
    """A cell as `Photo_A` and `photo a` have it in common, or `1` and `1.0`."""
    cell = cell.strip()
    return plain(cell) if cell[:1].isalpha() else re.sub(r"[.,]0+$", "", cell.lower())


def _side_words(table: LabelTable, columns: list[int]) -> dict[str, float]:
    """The first photo's share, for each word that names a side."""
    if codes := table.source.winner_codes:
        parts = (code.rpartition("=") for code in codes.lower().split(","))
        given = {_code(code): word.strip() for code, _, word in parts}
        for word in given.values():
            check_choice("meaning in --winner-codes", word, SHARES)
        return {code: SHARES[word] for code, word in given.items()}
    marks = _marks(table, columns)
    names = [marks, tuple(plain(table.header[column]) for column in columns[:2])]
    if marks in SIDES or marks[::-1] in SIDES:
        names += [words if marks in SIDES else words[::-1] for words in SIDES[:3]]
    # Under a heading such as `label`, a 1 may as well mean that the first photo won.
    may_count = columns[2] in {*table.matching(WINNER)} - {*table.matching(YES_OR_NO)}
    shares = {word: 1.0 - side for words in names for side, word in enumerate(words) if word}
    return {word: share for word, share in shares.items() if may_count or not word.isdigit()}


def _share_by_name(first: str, second: str, winner: str, default: float) -> float:
    if winner and winner in (first, second):
        return float(winner == first)
    fits = [_may_be_same(_key(winner), _key(name)) for name in (first, second)]
    return float(fits[0]) if winner and fits[0] != fits[1] else default


def _naming_columns(table: LabelTable, photos: list[str]) -> list[int]:
    """The columns that name photos of the folder, less those that repeat an earlier column's."""
    known = {_key(photo)[-1] for photo in photos}
    columns: dict[int, list[list[str]]] = {}
    for column, cells in enumerate(table.grid[:SAMPLE_ROWS].T):
        keys = [_key(cell.strip()) for cell in cells]
        found = sum(k[-1] in known and not is_number(c) for k, c in zip(keys, cells, strict=True))
        is_repeat = any(all(map(_may_be_same, keys, other)) for other in columns.values())
        if 2 * found > len(cells) and not is_repeat:
            columns[column] = keys
    return list(columns)


def _key(path: str) -> list[str]:
    """A path's folders and name, in lower case and with no suffix."""
    path = clean_path(path).casefold()
    return (posixpath.splitext(path)[0] if is_photo(path) else path).split("/")


def _may_be_same(one: list[str], other: list[str]) -> bool:
    return one[-len(other) :] == other[-len(one) :]
