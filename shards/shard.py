"""One shard: a tar and a receipt for each stage, all with the same photos in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from foveal.runtime.errors import FovealError
from foveal.runtime.files import write_if_changed
from foveal.runtime.storage import Location, on_disk, storage
from foveal.shards.codec import tar_key
from foveal.shards.files import Files
from foveal.shards.labels import Skip
from foveal.shards.manifest import ShardPlan
from foveal.shards.receipts import (
    RECEIPT_SUFFIX,
    Index,
    Receipt,
    read_index,
    read_receipt,
    write_receipt,
)
from foveal.shards.recipe import INGEST, PHOTO, Recipe, digest
from foveal.shards.tars import TarReader, TarWriter, damaged, list_members


class State(StrEnum):
    """Whether one stage's tar of one shard is up to date."""

    FRESH = "fresh"
    STALE = "stale"  # Made with other parameters, or from other photos.
    DAMAGED = "damaged"  # The tar is gone, or is not the size that its receipt gives.
    MISSING = "missing"  # No receipt.


@dataclass
class PendingTar:
    """A tar being written, with the other facts that go in its receipt."""

    tar: TarWriter
    tally: dict[str, int] = field(default_factory=dict)
    weights: str | None = None
    skipped: list[Skip] = field(default_factory=list)
    kept: list[Skip] = field(default_factory=list)
    signatures: bytearray = field(default_factory=bytearray)
    large: int = 0


@dataclass(frozen=True)
class Shard:
    """Reads, checks and writes the files of one shard."""

    files: Files
    number: int
    plan: ShardPlan
    recipe: Recipe

    @property
    def folder(self) -> Location:
        return self.files.folder

    def tar_name(self, stage: str) -> str:
        return f"{stage}/{self.number:05d}.tar"

    def _receipt_name(self, stage: str) -> str:
        return f"{stage}/{self.number:05d}{RECEIPT_SUFFIX}"

    @property
    def signatures_name(self) -> str:
        return f"{INGEST}/{self.number:05d}.signatures"

    def tar_path(self, stage: str) -> Location:
        return self.files.path(self.tar_name(stage))

    def _local_path(self, name: str) -> Path:
        """For the methods that only a build calls, which need the store on a disk."""
        return on_disk(self.files.path(name))

    def receipt(self, stage: str) -> Receipt | None:
        """A stage's receipt, or None if it is missing or unreadable."""
        with suppress(FileNotFoundError), self.files.open(self._receipt_name(stage)) as file:
            return read_receipt(file)
        return None

    def verified_index(self, stage: str, receipt: Receipt) -> Index | None:
        """A stage's index, or None if it does not match the checksum in `receipt`."""
        with self.files.open(self._receipt_name(stage)) as file:
            return read_index(file, receipt)

    def ingested(self) -> Receipt | None:
        """Ingest's receipt, if it matches the current plan and parameters."""
        receipt = self.receipt(INGEST)
        wanted = self.recipe.digests[INGEST], self.plan.sources
        return receipt if receipt and (receipt.recipe, receipt.sources) == wanted else None

    def state(self, stage: str) -> State:
        """A tar is fresh when its receipt matches what would be built now."""
        receipt, ingested = self.receipt(stage), self.ingested()
        if receipt is None:
            return State.MISSING
        same_photos = ingested and receipt.photos == ingested.photos
        same_recipe = receipt.recipe == self.recipe.digests[stage]
        if not same_photos or not same_recipe or stage in self.recipe.edited:
            return State.STALE
        is_complete = self.files.size(self.tar_name(stage)) == receipt.size
        return State.FRESH if is_complete else State.DAMAGED

    def unfinished(self, stages: list[str]) -> list[str]:
        """Those of `stages` whose tars are not fresh."""
        return [stage for stage in stages if self.state(stage) != State.FRESH]

    def index(self, stage: str) -> Index:
        return self._receipt_and_index(stage)[1]

    def reader(self, stage: str) -> TarReader:
        return self.files.tar(self.tar_name(stage), *self._receipt_and_index(stage))

    def signatures(self) -> bytes | None:
        """Its photos' signatures, in order. None in a version 1 store, or if they are damaged."""
        receipt = self.receipt(INGEST)
        with suppress(FileNotFoundError), self.files.open(self.signatures_name) as file:
            content = file.read()
            if receipt and crc32(content) == receipt.signatures_checksum:
                return content
        return None

    def stored_ids(self) -> list[str]:
        """The planned photos that ingest has stored, even if its tar is stale."""
        if receipt := self.receipt(INGEST):
            skipped = {skip.id for skip in receipt.skipped}
            return [photo for photo in self.plan.ids if photo not in skipped]
        # A build that is killed as it replaces the tar leaves a whole one with no receipt.
        keys = list_members(self._local_path(self.tar_name(INGEST)))
        return [photo for photo in self.plan.ids if tar_key(photo) in keys] if keys else []

    def stored_photo(self, photo_id: str) -> bytes | None:
        """A photo as ingest stored it, even if its tar is stale. None if it is lost."""
        path, receipt = self._local_path(self.tar_name(INGEST)), self.receipt(INGEST)
        if receipt and (index := self.verified_index(INGEST, receipt)):
            with suppress(FovealError, ValueError):
                return TarReader(path, index).read(PHOTO, index.ids.index(photo_id))
        elif member := list_members(path).get(tar_key(photo_id)):
            with path.open("rb") as file:
                file.seek(member.offset_data)
                return file.read(member.size)
        return None

    def _receipt_and_index(self, stage: str) -> tuple[Receipt, Index]:
        receipt = self.receipt(stage)
        # Checked again, in case another command has rebuilt the tar since the caller looked.
        current = receipt and receipt.recipe == self.recipe.digests[stage]
        if receipt and current and (index := self.verified_index(stage, receipt)):
            return receipt, index
        raise damaged(self.files.path(self._receipt_name(stage)), "is damaged, or was just rebuilt")

    @contextmanager
    def write(self, stage: str) -> Iterator[PendingTar]:
        """Replace a stage's tar. If this is killed, no receipt describes the wrong tar."""
        path = self._local_path(self.tar_name(stage))
        with storage(path).write() as file:
            pending = PendingTar(TarWriter(file, list(self.recipe.stages[stage].writes)))
            yield pending
            pending.tar.finish()
            Path(file.name).stat()  # Raises if a stopped build has removed the partial file.
            self.drop_receipt(stage)
        if stage == INGEST:
            write_if_changed(self._local_path(self.signatures_name), bytes(pending.signatures))
        index = pending.tar.index
        index_line = index.to_json()
        receipt = Receipt(
            recipe=self.recipe.digests[stage],
            photos=digest([index.ids, index.digests]),
            count=len(index.ids),
            size=pending.tar.size,
            checksum=pending.tar.checksum,
            index_checksum=crc32(index_line),
            tally=pending.tally,
            weights=pending.weights,
            sources=self.plan.sources if stage == INGEST else "",
            skipped=pending.skipped,
            kept=pending.kept,
            signatures_checksum=crc32(pending.signatures) if stage == INGEST else None,
            large=pending.large,
        )
        write_receipt(self._local_path(self._receipt_name(stage)), receipt, index_line)

    def drop_receipt(self, stage: str) -> None:
        self._local_path(self._receipt_name(stage)).unlink(missing_ok=True)

    def mark_corrupt(self, stage: str) -> None:
        """Make a bad tar count as unfinished, so that the next build redoes it."""
        path, receipt = self._local_path(self._receipt_name(stage)), self.receipt(stage)
        if stage == INGEST and receipt and (index := self.verified_index(stage, receipt)):
            # It also lists the shard's photos, without which no intact view could be read.
            write_receipt(path, replace(receipt, size=0), index.to_json())
        else:
            self.drop_receipt(stage)

    def delete(self) -> None:
        self._local_path(self.signatures_name).unlink(missing_ok=True)
        for stage in self.recipe.stages:
            self.drop_receipt(stage)
            self._local_path(self.tar_name(stage)).unlink(missing_ok=True)
