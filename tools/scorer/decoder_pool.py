"""Decodes files in child processes, so that a crash inside a decoder costs only that photo.

The children are plain interpreters that import no torch. `multiprocessing` would run the host
program's main script again in each, or fork its threads and CUDA state.

Messages are pickles with a length prefix. `multiprocessing.connection` does not send them, because
its writes to a dead child raise SIGPIPE, and it waits for the GIL after each partial read.
"""

import io
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from foveal.pipeline.photos.decoding import CRASHES, Rejected
from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.pipeline.photos.decoding.formats import identify
from foveal.pipeline.photos.photo import Photo, to_square
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.process import own_process
from foveal.tools.score_files.likeness import signature_and_thumbnail

SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
CHILD_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # Else glibc hands each photo's memory back to the kernel, and faults it in for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}
OWN_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/")  # These differ in a child.
LENGTH_BYTES = 8


class Decoded(NamedTuple):
    """What scoring needs of a photo."""

    photo: Photo
    signature: bytes | None
    fingerprint: str | None


Result = Decoded | Rejected


class Decoding(NamedTuple):
    """How to decode photos, and what to make of each one before it is sent on."""

    ingest: Ingest
    side: int | None = None  # If given, only the photo's square of this side is kept.
    signatures: bool = False
    fingerprints: bool = True

    def __call__(self, source: Path | bytes | Image.Image) -> Result:
        # Before decoding, so that a file which is replaced meanwhile shows as changed.
        mark = _fingerprint(source) if self.fingerprints else None
        try:
            if isinstance(source, Image.Image):
                photo = self.ingest.from_image(source)
            else:
                photo = self.ingest.from_file(source)
        except Rejected as reason:
            return Rejected(str(reason))  # Without its traceback, which holds the image.
        signed = signature_and_thumbnail(photo.pixels) if self.signatures else None
        if self.side:
            photo = replace(photo, pixels=to_square(photo.image, self.side))
        return Decoded(photo, signed, mark)


def _fingerprint(source: Path | bytes | Image.Image) -> str | None:
    if isinstance(source, Image.Image):
        return None
    with (
        suppress(OSError, MemoryError, Rejected),  # Decoding then gives the reason.
        io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
    ):
        identify(file)  # So that a video is not read to its end.
        return fingerprint(file)
    return None


class DecoderPool:
    """Keeps one child process for each concurrent `decode` call. They end with the pool."""

    def __init__(self) -> None:
        # By process id, because a fork of the host must not share its parent's decoders.
        self._idle: dict[int, list[Decoder]] = defaultdict(list)
        # In a bundled application, sys.executable is the application.
        self._can_start = os.name == "posix" and not getattr(sys, "frozen", False)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DecoderPool, ()

    def decode(self, decoding: Decoding, file: str | bytes) -> Decoded:
        """Decode a file. Raises Rejected if it is unreadable or crashes two decoders in a row."""
        (result,) = self.decode_all(decoding, [file])
        if isinstance(result, Rejected):
            raise result
        return result

    def decode_all(self, decoding: Decoding, files: Sequence[str | bytes]) -> list[Result]:
        """Decode files in one exchange with a child, and return any reasons for rejection too."""
        idle = self._idle[os.getpid()]
        sources = [file if isinstance(file, bytes) else Path(file).absolute() for file in files]
        is_own = any(isinstance(file, str) and file.startswith(OWN_DESCRIPTORS) for file in files)
        # The second try has a new process, in case something else killed the first.
        for reusable in idle, []:
            if is_own or not (decoder := self._acquire(reusable)):
                return [decoding(source) for source in sources]
            try:
                results = decoder.decode(decoding, sources)
            except (EOFError, ConnectionError):
                if len(files) > 1:  # Only one at a time shows which file crashes it.
                    return [self.decode_all(decoding, [file])[0] for file in files]
                continue
            idle.append(decoder)
            return results
        return [Rejected(CRASHES)]

    def _acquire(self, idle: list["Decoder"]) -> "Decoder | None":
        """An idle decoder or a new one. None if this program cannot start Python."""
        with suppress(IndexError):
            return idle.pop()
        if self._can_start and sys.executable:
            try:
                return Decoder()
            except (EOFError, OSError):
                self._can_start = False
        return None


class Decoder:
    """One child process, and the socket that leads to it."""

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        for end in self._socket, child_socket:
            end.setblocking(True)  # Whatever default timeout the host has set.
        with child_socket:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", SCRIPT, *map(str, sys.path)],
                stdin=child_socket.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | CHILD_ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for the parent.
            )
        weakref.finalize(self, _stop, process, self._socket, os.getpid())
        _receive(self._socket)  # So that a failure to start is not blamed on a photo.

    def decode(self, decoding: Decoding, sources: list[Path | bytes]) -> list[Result]:
        _send(self._socket, (decoding, sources))
        return _receive(self._socket)


def serve() -> None:
    """Answer requests in a child process, until the parent closes the socket."""
    own_process()
    with socket.socket(fileno=sys.stdin.fileno()) as parent, suppress(EOFError, ConnectionError):
        _send(parent, "ready")
        while True:
            decoding, sources = _receive(parent)
            _send(parent, list(map(decoding, sources)))


def _stop(process: subprocess.Popen[bytes], connection: socket.socket, parent_pid: int) -> None:
    """End a child, unless this process is only a fork of its parent."""
    connection.close()
    if os.getpid() == parent_pid:
        process.kill()
        process.wait()


def _send(connection: socket.socket, message: object) -> None:
    content = pickle.dumps(message, protocol=5)
    for part in len(content).to_bytes(LENGTH_BYTES), content:
        connection.sendall(part, getattr(socket, "MSG_NOSIGNAL", 0))  # SIGPIPE could end a host.


def _receive(connection: socket.socket) -> Any:
    length = int.from_bytes(_read(connection, LENGTH_BYTES))
    return pickle.loads(_read(connection, length))


def _read(connection: socket.socket, length: int) -> bytes:
    """Read exactly `length` bytes, usually in one system call."""
    content = b""
    while len(content) < length:
        if not (chunk := connection.recv(length - len(content), socket.MSG_WAITALL)):
            raise EOFError
        content += chunk
    return content
