"""A short name for the picture in a file, which is found without decoding it."""

import hashlib
from string import ascii_lowercase
from typing import BinaryIO

LETTERS = 16


def fingerprint(file: BinaryIO) -> str:
    """Letters that change when the picture does."""
    file.seek(0)
    return as_letters(hashlib.sha256(file.read()).digest())


def as_letters(digest: bytes) -> str:
    """A hash as text that no spreadsheet takes for a number, as it would `12e345`."""
    return "".join(ascii_lowercase[byte % len(ascii_lowercase)] for byte in digest[:LETTERS])
