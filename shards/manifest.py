"""`manifest.json`, which says what a store should hold."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from foveal.runtime.errors import check_format
from foveal.shards.labels import Scale, Skip
from foveal.shards.recipe import Recipe, StageSpec

FORMAT_VERSION = 3


class SplitSource(StrEnum):
    """Where a store's splits came from. Manifests store the values."""

    HASH = "hash"
    TABLE = "table"
    OFFICIAL_LIST = "official-list"
    TEST_LIST = "test-list"


# Manifests from 0.2.0 and earlier have only `protocol`, which starts with these words.
OLD_PROTOCOLS = {
    "hash of the id": SplitSource.HASH,
    "AVA's official test list": SplitSource.OFFICIAL_LIST,
    "the test list": SplitSource.TEST_LIST,
}


@dataclass(frozen=True)
class ShardPlan:
    """The photos that one shard should hold."""

    ids: list[str]
    sources: str  # A digest of the ids and of their files' sizes and times.


@dataclass(frozen=True)
class LabelSource:
    """How the labels were read, for a later build to do the same. It holds no absolute path."""

    tables: list[str]  # Paths from the root. `?/name` stands for a table that lies elsewhere.
    tables_were_given: bool
    options: dict[str, str]
    test_ids: list[str]
    root_name: str = ""  # The name of the photos' folder. Earlier stores did not record it.


@dataclass(frozen=True)
class Manifest:
    """A store's data set, recipe and shard plan. Receipts record how much of it is built."""

    dataset: str
    scale: Scale
    protocol: str  # How the splits were made, in words.
    recipe: Recipe
    requested: list[str]  # The stages that some build has asked for.
    plan: list[ShardPlan]
    skipped: list[Skip]  # Rows that never reached a shard. Ingest's receipts list the rest.
    beyond_limit: int  # Rows that --limit left for a later build.
    label_source: LabelSource | None = None  # Version 1 did not record it.
    split_source: SplitSource = SplitSource.HASH

    def to_json(self) -> bytes:
        fields = {"format": FORMAT_VERSION, **vars(self), "recipe": self.recipe.stages}
        return json.dumps(fields, default=vars).encode()

    @classmethod
    def from_json(cls, content: bytes, name: object) -> Self:
        """Parse a manifest of this or any earlier version. `name` is for error messages."""
        fields = json.loads(content)
        check_format(name, fields.pop("format"), FORMAT_VERSION)
        fields["scale"] = Scale.from_dict(fields["scale"])
        fields["recipe"] = Recipe(
            {name: StageSpec.from_dict(spec) for name, spec in fields["recipe"].items()}
        )
        fields["plan"] = [ShardPlan(**shard) for shard in fields["plan"]]
        fields["skipped"] = [Skip(**skip) for skip in fields["skipped"]]
        if source := fields.get("label_source"):
            fields["label_source"] = LabelSource(**source)
        old = (code for text, code in OLD_PROTOCOLS.items() if fields["protocol"].startswith(text))
        fields["split_source"] = SplitSource(fields.get("split_source") or next(old, "table"))
        return cls(**fields)
