"""A location is a path or a URL. `storage(location)` gives the same operations for both.

pathlib alone would take `s3://bucket` for a folder called `s3:`.
"""

import io
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from foveal.runtime.errors import FovealError, missing_extra
from foveal.runtime.files import atomic_write, inside, lock_folder

SCHEMES = ("s3",)  # fsspec's names. Each has an extra of the same name.
URL = re.compile(rf"({'|'.join(SCHEMES)}):/+(.*?)/*", re.IGNORECASE | re.DOTALL)
CHUNK = 1 << 23
STREAM_BUFFER = 1 << 18
CREDENTIALS = re.compile(r"(?<=://)[^\s/:@]*(:[^\s@]*)?@")


class ObjectInfo(NamedTuple):
    """An object's size and ETag, from a bucket's listing."""

    size: int
    etag: str


@dataclass(frozen=True)
class Url:
    """A file or folder in object storage, with the operations of `Disk` and some of `Path`.

    A failed request raises FovealError, where UPath would take denied access for a missing file.
    """

    path: str  # bucket/key
    scheme: str = "s3"

    local = None
    read_threads = 10  # Requests are slow, and botocore keeps this many connections.
    rebuild_advice = "build the store on a disk, and copy it there again"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.path}/{name}", self.scheme)

    @property
    def parent(self) -> "Url":
        return Url(posixpath.dirname(self.path), self.scheme)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.path)[1]

    def absolute(self) -> Self:
        return self

    resolve = absolute
    child = __truediv__

    def objects(self) -> dict[str, ObjectInfo]:
        """Every object under this folder, by relative path. It costs one request per thousand."""
        with self._request("list") as remote:
            listing = remote.find(self.path, detail=True)
        prefix = f"{self.path}/"
        return {
            name.removeprefix(prefix): ObjectInfo(info["size"], info.get("ETag", ""))
            for name, info in listing.items()
            if name.startswith(prefix) and not name.endswith("/")  # A folder's marker.
        }

    def size(self) -> int | None:
        with self._request("read") as remote, suppress(FileNotFoundError):
            info = remote.info(self.path)
            return info["size"] if info["type"] == "file" else None
        return None

    def version(self) -> str:
        """Text that changes when the file does."""
        with self._request("read") as remote:
            info = remote.info(self.path)
        return f"{info['size']} {info.get('ETag')}"

    def read_bytes(self) -> bytes:
        with self._request("read") as remote:
            return remote.cat_file(self.path, max_concurrency=1)  # Else it asks the size first.

    def read_start(self, count: int) -> bytes:
        try:
            with self._request("read") as remote:
                return remote.cat_file(self.path, start=0, end=count)
        except FovealError:
            if self.size() == 0:  # S3 refuses any range of an empty object.
                return b""
            raise

    def chunks(self) -> Iterator[bytes]:
        with self._request("read") as remote, remote.open(self.path, cache_type="none") as file:
            while chunk := file.read(CHUNK):
                yield chunk

    def names(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.objects()})

    def open(self) -> BinaryIO:
        return io.BytesIO(self.read_bytes())

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        """Like `open`, for a file too large for memory. It is fetched a chunk at a time."""
        with self._request("read") as remote, remote.open(self.path, block_size=CHUNK) as file:
            yield file

    @contextmanager
    def write(self) -> Iterator[BinaryIO]:
        """Yield a temporary file, and upload it once it is complete."""
        # Not fsspec's own file, which on an error uploads what it has so far.
        with tempfile.TemporaryDirectory() as scratch:
            with atomic_write(path := Path(scratch, self.name)) as file:
                yield file
            with self._request("write") as remote:
                remote.put_file(str(path), self.path, max_concurrency=2)

    def lock(self) -> AbstractContextManager[None]:
        return nullcontext()  # Buckets have no locks.

    def remove_if_empty(self) -> None:
        """A bucket has no empty folders."""

    def replace(self, target: "Url") -> None:
        """Move this object, by a copy that the server makes."""
        with target._request("write") as remote:
            remote.cp_file(self.path, target.path)
        self.unlink()

    def unlink(self) -> None:
        with self._request("delete") as remote:
            remote.rm_file(self.path)

    @contextmanager
    def _request(self, verb: str) -> Iterator[Any]:
        """Yield the fsspec file system, and turn any failure to `verb` into a FovealError."""
        advice = "Check the URL, the network, your AWS credentials and any AWS_ENDPOINT_URL"
        try:
            remote = _filesystem(self.scheme)
            # Never write anonymously: a mistyped --out could send photos to a public bucket.
            if verb in ("list", "read") and _lacks_credentials(remote, self.path.split("/")[0]):
                remote = _filesystem(self.scheme, anon=True)
                advice = (
                    "No AWS credentials were found. Unless the bucket is public, set AWS_PROFILE, "
                    "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Check the URL, the network "
                    "and any AWS_ENDPOINT_URL"
                )
            yield remote
        except (FovealError, MemoryError):
            raise
        except Exception as error:  # noqa: BLE001 - s3fs, botocore and aiohttp share no base
            reason = without_credentials(" ".join(str(error).split())).rstrip(".")
            raise FovealError(
                f"Cannot {verb} {self}: {reason or type(error).__name__}. "
                f"{advice}, then run it again."
            ) from None


@dataclass(frozen=True)
class Disk:
    """A file or folder on a file system, with the same operations as `Url`."""

    local: Path

    read_threads = 1
    rebuild_advice = "run the store's `pipeline build-shards` command again"

    def child(self, name: str) -> Path:
        """The path of `name` in this folder. A link that leads outside is refused."""
        return inside(self.local, name)

    def size(self) -> int | None:
        """The size in bytes, or None if there is no such file."""
        return self.local.stat().st_size if self.local.is_file() else None

    def version(self) -> str:
        stat = self.local.stat()
        return f"{stat.st_size} {stat.st_mtime_ns}"

    def names(self) -> list[str]:
        """The files and folders in an output folder, which need not exist yet."""
        if self.local.exists() and not self.local.is_dir():
            raise FovealError(f"{self.local} is a file. Give --out a new or empty folder.")
        return [entry.name for entry in self.local.iterdir()] if self.local.exists() else []

    def open(self) -> BinaryIO:
        return self.local.open("rb")

    def stream(self) -> BinaryIO:
        return self.local.open("rb", buffering=STREAM_BUFFER)

    def read_start(self, count: int) -> bytes:
        """The file's first `count` bytes."""
        with self.local.open("rb", buffering=0) as file:
            return file.read(count)

    def chunks(self) -> Iterator[bytes]:
        with self.open() as file:
            yield from iter(lambda: file.read(CHUNK), b"")

    def write(self) -> AbstractContextManager[BinaryIO]:
        """Yield a file that appears only once it is complete."""
        self.local.parent.mkdir(exist_ok=True)
        return atomic_write(self.local)

    def lock(self) -> AbstractContextManager[None]:
        return lock_folder(self.local)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.local.rmdir()


Location = Path | Url


def storage(location: Location) -> Disk | Url:
    """The object that reads, writes and lists a location."""
    return location if isinstance(location, Url) else Disk(location)


def _filesystem(scheme: str, **options: bool) -> Any:
    import fsspec

    try:
        return fsspec.filesystem(scheme, use_listings_cache=False, **options)
    except ImportError:
        raise missing_extra(f"{scheme}://", scheme) from None


@cache
def _lacks_credentials(remote: Any, bucket: str) -> bool:
    """Test by signing a URL, which looks for credentials as a request does, but sends nothing."""
    from botocore.exceptions import NoCredentialsError  # type: ignore[import-untyped]

    try:
        remote.url(f"{bucket}/key")
    except NoCredentialsError:
        return True
    return False


def locate(given: str | os.PathLike[str] | Url) -> Location:
    """Parse a path or URL. Errors never repeat the URL, which may hold a secret."""
    if isinstance(given, Url):
        return given
    text = os.fspath(given).removeprefix("file://")
    if not (match := URL.fullmatch(text)):
        if "://" in text:
            raise FovealError("Foveal takes no URL but s3://BUCKET/PATH. Give that, or a path.")
        return Path(text)
    if not re.fullmatch(r"[\w.-]+(/[^?]*)?", match[2]):
        raise FovealError(
            "Write the URL as s3://BUCKET/PATH, with no credentials or query. Give those "
            "in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a server in AWS_ENDPOINT_URL."
        )
    return Url(match[2], match[1].lower())


def on_disk(location: Location) -> Path:
    """The location as a path, for work that needs a file system. A URL is refused."""
    if isinstance(location, Url):
        raise FovealError(
            f"{location} is in object storage, and this needs a file system. "
            "Give a path, and copy the files to or from the bucket yourself."
        )
    return location


def without_credentials(message: str) -> str:
    return CREDENTIALS.sub("", message)
