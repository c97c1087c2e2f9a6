"""One sample of a container, and the keys that tell samples apart."""

from collections.abc import Sequence
from typing import NamedTuple


class TarMember(NamedTuple):
    """A file in a tar. A link or an oversized file has no content, and a `problem`."""

    name: str
    content: bytes
    problem: str | None = None


class Sample(NamedTuple):
    """An encoded image, or the reason why the sample has none.

    In a tar, `name` is the image's. `members` is one list for all neighbours that share a key.
    """

    key: str
    image: bytes | None
    error: str | None = None
    members: Sequence[TarMember] = ()
    name: str = ""


class UniqueKeys:
    """Numbers a container's repeats of a key, as in `a#2`, so that a row names one image."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def __call__(self, key: str) -> str:
        count = self._counts[key] = self._counts.get(key, 0) + 1
        return key if count == 1 else self(f"{key}#{count}")
