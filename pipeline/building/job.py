"""The unit of work and of retry: bringing one shard up to date."""

from dataclasses import dataclass

from foveal.pipeline.building.sharding import OriginalFiles
from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.pipeline.stages.config import Stages
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import storage
from foveal.shards.labels import Skip
from foveal.shards.recipe import INGEST
from foveal.shards.shard import Shard

TAR_BYTES_PER_MEMBER = 768
SIZE_SAMPLE = 8  # How many of a shard's photos its size is estimated from.


@dataclass(frozen=True)
class Job:
    """The stages that one shard still needs, and all that a worker needs to run them."""

    shard: Shard
    stages: Stages
    unfinished: list[str]
    originals: OriginalFiles | None = None  # Given when ingest is among the unfinished stages.
    keep: frozenset[str] = frozenset()  # Stored photos, which stay if their files cannot be read.
    retry: bool = False  # Ingest runs although its tar is fresh.
    decoders: DecoderPool | None = None  # Given where a photo must not crash this process.

    def stage_sizes(self) -> dict[str, int]:
        """About how many bytes each unfinished stage's tar will take."""
        ids = self.shard.plan.ids
        later = self.stages.among(self.unfinished)
        sizes = {name: stage.typical_bytes * len(ids) for name, stage in later.items()}
        if self.originals is None:
            return sizes
        sample = [self._stored_size(self.originals, photo) for photo in ids[:SIZE_SAMPLE]]
        return {INGEST: (sum(sample) // len(sample) + TAR_BYTES_PER_MEMBER) * len(ids), **sizes}

    def _stored_size(self, originals: OriginalFiles, photo_id: str) -> int:
        ingest, file = self.stages.ingest, originals.files.get(photo_id)
        if file is None:
            return ingest.reduced_size()
        if not (root := storage(originals.root).local):  # Its header would cost a request.
            return min(originals.listed[file].size, ingest.reduced_size())
        return ingest.stored_size(root / file)

    def growth(self) -> int:
        """About how many bytes the store will grow by, as new tars replace old ones."""
        replaced = filter(None, map(self.shard.receipt, self.unfinished))
        return sum(self.stage_sizes().values()) - sum(receipt.size for receipt in replaced)


def lost_photo(shard: Shard, original: Skip, reason: str) -> FovealError:
    """The error for a photo that neither its original file nor the store can supply."""
    return FovealError(
        f"Cannot read {original.file} ({original.reason}), nor its copy in "
        f"{shard.tar_path(INGEST)} ({reason}). Restore the file, or remove it with --prune."
    )
