"""The table of votes and splits, which sits beside the tars."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from foveal.shards.pairs import Pairs

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Scale:
    """What a data set's labels mean.

    `ratings` are the bins of a distribution, in rising order: the ratings that people could give
    (`votes`), even steps across a range (`score`), or 0 for bad and 1 for good (`binary`).
    With only `pairs`, they are 0 for losing to a typical photo and 1 for beating it.
    """

    kind: Literal["votes", "score", "binary", "pairs", "none"]
    ratings: tuple[float, ...]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["kind"], tuple(map(float, fields["ratings"])))

    def __str__(self) -> str:
        names = {"binary": "good/bad labels", "pairs": "pairs of photos", "none": "no labels"}
        if self.kind in names:
            return names[self.kind]
        noun = "votes" if self.kind == "votes" else "scores"
        return f"{noun} from {self.ratings[0]:g} to {self.ratings[-1]:g}"

    def distributions(self, scores: Floats) -> Floats:
        """(N, ratings) probabilities that split each score between its two nearest ratings."""
        shares = [np.interp(scores, self.ratings, row) for row in np.eye(len(self.ratings))]
        return np.stack(shares, axis=1)

    def mean(self, votes: Floats) -> Floats:
        """Each row's mean rating, rounded so that a mean of exactly 5 is 5 from proportions too."""
        return np.round(votes @ np.array(self.ratings) / votes.sum(axis=1), 9)


AVA_SCALE = Scale("votes", tuple(map(float, range(1, 11))))
PAIRS_SCALE = Scale("pairs", (0.0, 1.0))


@dataclass(frozen=True)
class Labels:
    """One row per photo.

    A row of `votes` is all zero where the source has no histogram, and a score is NaN where it has
    none. Near copies and bursts share a group, which is the id of one of them. A photo's group is
    None until it is stored.
    """

    ids: list[str]
    splits: list[str]
    scores: Floats
    votes: Floats
    groups: Sequence[str | None] = ()
    pairs: Pairs = field(default_factory=Pairs)

    def __post_init__(self) -> None:
        if not self.groups:
            object.__setattr__(self, "groups", [None] * len(self.ids))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def split_keys(self) -> list[str]:
        """A key that a photo shares with its copies."""
        return [group or photo for group, photo in zip(self.groups, self.ids, strict=True)]

    @cached_property
    def draw_keys(self) -> list[str]:
        """What to draw splits and resamples by, so that copies and linked pairs stay together."""
        return self.pairs.linked(self.split_keys) if self.pairs else self.split_keys

    @cached_property
    def draw_units(self) -> Rows:
        """`draw_keys` as numbers."""
        return np.unique(self.draw_keys, return_inverse=True)[1]

    @property
    def has_score(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.scores)

    @property
    def has_label(self) -> NDArray[np.bool_]:
        """Whether each photo has a score, or is in a pair."""
        return self.has_score | (np.bincount(self.pairs.rows.ravel(), minlength=len(self)) > 0)

    def copies(self) -> list[list[str]]:
        """The ids in each group of more than one photo."""
        sizes = Counter(self.groups)
        members = defaultdict(list)
        for photo, group in zip(self.ids, self.groups, strict=True):
            if group and sizes[group] > 1:
                members[group].append(photo)
        return sorted(map(sorted, members.values()))

    @property
    def has_votes(self) -> NDArray[np.bool_]:
        return self.votes.sum(axis=1) > 0

    def row(self, row: int) -> dict[str, Any]:
        """One photo's labels. `votes` is None without a histogram, and `score` without one."""
        return {
            "id": self.ids[row],
            "split": self.splits[row],
            "votes": self.votes[row].copy() if self.votes[row].any() else None,
            "score": None if np.isnan(self.scores[row]) else float(self.scores[row]),
        }

    def take(self, rows: Sequence[int] | Rows) -> "Labels":
        """A table of these rows, in this order, with the pairs that lie among them."""
        return Labels(
            [self.ids[row] for row in rows],
            [self.splits[row] for row in rows],
            self.scores[rows],
            self.votes[rows],
            [self.groups[row] for row in rows],
            self.pairs.among(rows, len(self)) if self.pairs else self.pairs,
        )

    def to_json(self) -> bytes:
        """The content of `labels.json`. Its first field is a checksum of the rest."""
        counts = self.votes.astype(np.int64)
        columns = {
            "ids": self.ids,
            "splits": self.splits,
            "groups": self.groups,
            "scores": np.where(np.isnan(self.scores), np.array(None), self.scores).tolist(),
            "votes": (counts if np.array_equal(counts, self.votes) else self.votes).T.tolist(),
        }
        if self.pairs:
            columns |= {"pairs": self.pairs.rows.tolist(), "pair_votes": self.pairs.votes.tolist()}
        rest = json.dumps(columns, separators=(",", ":")).encode().removeprefix(b"{")
        return b'{"checksum":%d,%s' % (crc32(rest), rest)

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        columns = json.loads(content)
        if columns["checksum"] != crc32(content.partition(b",")[2]):
            raise ValueError("its checksum is wrong")
        ids = columns["ids"]
        scores = np.array(columns["scores"], dtype=float).reshape(len(ids))
        votes = np.array(columns["votes"], dtype=float).reshape(len(columns["votes"]), len(ids))
        pairs = Pairs.summed(columns.get("pairs", []), columns.get("pair_votes", []))
        # Version 1 drew its splits by id, and its photos keep them.
        return cls(ids, columns["splits"], scores, votes.T, columns.get("groups", ids), pairs)


@dataclass(frozen=True)
class Skip:
    """A label row or photo that is not in the store. Skips are counted by `reason`."""

    id: str
    file: str
    reason: str
    code: str | None = None  # Set by ingest, whose receipts from 0.2.0 and earlier have none.
