"""Finds photos in the cache: their features by their pixels, and their pixels' hash by their file.

So a file that was seen before is not decoded, and one with a new rating is only decoded. The rows'
`fingerprint` is no key, since it is short and reads only a part of some files.
"""

import hashlib
import io
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from foveal.pipeline.photos.decoding import Rejected
from foveal.pipeline.photos.decoding.formats import identify
from foveal.pipeline.stages.ingest import Ingest
from foveal.tools.scorer.backbone import Backbone
from foveal.tools.scorer.cache import Cache
from foveal.tools.scorer.preprocess import Preprocessed, Snapshot


def recall(
    backbone: Backbone,
    ingest: Ingest,
    needs_signature: bool,
    decode: Callable[[list[Snapshot]], list[Preprocessed]],
    items: list[Snapshot],
) -> list[Preprocessed]:
    """Like `decode`, but a photo that the cache knows comes with its features."""
    if not (cache := backbone.cache):
        return decode(items)
    prefix = backbone.key + backbone.precision.encode()
    versions = list(map(_version, items))
    keys = [_file_key(prefix + repr(ingest).encode(), item) for item in items]
    known = [_read(cache, *pair, needs_signature) for pair in zip(keys, items, strict=True)]
    decoded = iter(decode([item for item, hit in zip(items, known, strict=True) if not hit]))
    results = []
    for item, version, key, hit in zip(items, versions, keys, known, strict=True):
        results.append(result := hit or next(decoded))
        if photo := result.photo:
            pixels = hashlib.sha256(prefix + str(photo.pixels.shape).encode())
            pixels.update(photo.pixels.data)
            result.key = pixels.digest()
            _add_features(cache, result)
            if key and _version(item) == version:  # Or other bytes were decoded than were hashed.
                facts = json.dumps([result.key.hex(), result.size, result.fingerprint]).encode()
                cache.put(key, facts + b"\n" + (result.signature or b""))
    return results


def _read(
    cache: Cache, key: bytes | None, item: Snapshot, needs_signature: bool
) -> Preprocessed | None:
    facts, _, signature = ((key and cache.get(key)) or b"").partition(b"\n")
    if not facts or (needs_signature and not signature):
        return None
    pixels, size, fingerprint = json.loads(facts)
    path, key = item if isinstance(item, str) else None, bytes.fromhex(pixels)
    result = Preprocessed(path, None, signature or None, fingerprint, size, key=key)
    return result if _add_features(cache, result) else None


def _add_features(cache: Cache, item: Preprocessed) -> bool:
    if content := cache.get(item.key):
        item.photo, item.features = None, np.frombuffer(content, np.float32)
    return bool(content)


def _file_key(prefix: bytes, item: Snapshot) -> bytes | None:
    """A hash of a whole file. A pipe gets none, as it can be read only once."""
    if isinstance(item, bytes) or (isinstance(item, str) and os.path.isfile(item)):  # noqa: PTH113
        with (
            suppress(OSError, Rejected),  # Decoding then gives the reason.
            io.BytesIO(item) if isinstance(item, bytes) else Path(item).open("rb") as file,
        ):
            identify(file)  # So that a video is not read to its end.
            file.seek(0)
            return hashlib.file_digest(file, lambda: hashlib.sha256(prefix)).digest()
    return None


def _version(item: Snapshot) -> object:
    with suppress(OSError, ValueError):
        if isinstance(item, str):
            stat = Path(item).stat()
            return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return None
