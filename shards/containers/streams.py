"""Opens a container on a disk, in a bucket or on a web server, without holding it in memory."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from http.client import HTTPException
from typing import Any, BinaryIO
from urllib.parse import quote
from urllib.request import Request, urlopen

from foveal.runtime.errors import FovealError
from foveal.runtime.storage import locate, storage

WEB_URL = re.compile("https?://", re.IGNORECASE)
TIMEOUT_SECONDS = 60


def open_stream(path: str, *, seekable: bool = False) -> AbstractContextManager[BinaryIO]:
    """Open a path or URL. To be `seekable`, a web server's file is copied to a temporary one."""
    return _download(path, seekable) if WEB_URL.match(path) else storage(locate(path)).stream()


def version_of(path: str) -> str | None:
    """Text that changes when the file does, or None if there is no telling."""
    with suppress(OSError, HTTPException, ValueError):
        if not WEB_URL.match(path):
            return storage(locate(path)).version()
        with _request(path, "HEAD") as response:
            return str([response.headers[n] for n in ("Content-Length", "ETag", "Last-Modified")])
    return None


def _request(url: str, method: str) -> Any:
    request = Request(quote(url, safe="%/:[]+,;=@"), method=method)
    return urlopen(request, timeout=TIMEOUT_SECONDS)


@contextmanager
def _download(url: str, seekable: bool) -> Iterator[BinaryIO]:
    try:
        with _request(url, "GET") as response:
            if not seekable:
                yield response
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(response, copy)
                yield copy
    except (OSError, HTTPException, ValueError) as error:
        raise FovealError(
            f"Cannot read {url}: {error}. Check the URL and the network, then run it again."
        ) from None
