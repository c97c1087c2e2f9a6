"""Decodes files in child processes, so that a crash inside a decoder costs only that photo.

The children are plain interpreters that import no torch. `multiprocessing` would run the host
program's main script again in each, or fork its threads and CUDA state.

Messages are pickles with a length prefix. `multiprocessing.connection` does not send them, because
its writes to a dead child raise SIGPIPE, and it waits for the GIL after each partial read.
"""

import copy
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from foveal.pipeline.photos.decoding import Reason, Rejected
from foveal.runtime.process import own_process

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
CHILD_DIED = EOFError, ConnectionError

Result = TypeVar("Result")
# It takes a Path or bytes, and may raise Rejected. It is pickled, and should import no torch.
Decode = Callable[[Any], Result]


class DecoderPool:
    """Keeps one child process for each concurrent `map` call. They end with the pool."""

    def __init__(self) -> None:
        # By process id, because a fork of the host must not share its parent's decoders.
        self._idle: dict[int, list[Decoder]] = defaultdict(list)
        # In a bundled application, sys.executable is the application.
        self._can_start = os.name == "posix" and not getattr(sys, "frozen", False)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DecoderPool, ()

    def map(self, decode: Decode[Result], files: Sequence[str | bytes]) -> list[Result | Rejected]:
        """Call `decode` on each path or content, in one exchange with a child.

        A file is also rejected if it crashes two decoders in a row.
        """
        sources = [file if isinstance(file, bytes) else Path(file).absolute() for file in files]
        if any(isinstance(file, str) and file.startswith(OWN_DESCRIPTORS) for file in files):
            return _decode_all(decode, sources)
        with suppress(*CHILD_DIED):
            return self._run(self._take_idle() or self._start(), decode, sources)
        if len(files) > 1:  # Only one at a time shows which file crashes it.
            return [self.map(decode, [file])[0] for file in files]
        with suppress(*CHILD_DIED):  # A new process, in case something else killed the first.
            return self._run(self._start(), decode, sources)
        return [Rejected(Reason.CRASHES)]

    def _run(
        self, decoder: "Decoder | None", decode: Decode[Result], sources: list[Path | bytes]
    ) -> list[Result | Rejected]:
        if decoder is None:
            return _decode_all(decode, sources)
        _send(decoder.socket, (decode, sources))
        results = _receive(decoder.socket)
        self._idle[os.getpid()].append(decoder)
        return results

    def _take_idle(self) -> "Decoder | None":
        with suppress(IndexError):  # Another thread could take the last one after a check.
            return self._idle[os.getpid()].pop()
        return None

    def _start(self) -> "Decoder | None":
        """None if this program cannot start Python."""
        if self._can_start and sys.executable:
            try:
                return Decoder()
            except (EOFError, OSError):
                self._can_start = False
        return None


class Decoder:
    """One child process, and the socket that leads to it."""

    def __init__(self) -> None:
        self.socket, child_socket = socket.socketpair()
        for end in self.socket, child_socket:
            end.setblocking(True)  # Whatever default timeout the host has set.
        with child_socket:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", SCRIPT, *map(str, sys.path)],
                stdin=child_socket.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | CHILD_ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for the parent.
            )
        weakref.finalize(self, _stop, process, self.socket, os.getpid())
        _receive(self.socket)  # So that a failure to start is not blamed on a photo.


def _decode_all(decode: Decode[Result], sources: list[Path | bytes]) -> list[Result | Rejected]:
    results: list[Result | Rejected] = []
    for source in sources:
        try:
            results.append(decode(source))
        except Rejected as reason:
            results.append(copy.copy(reason))  # Without its traceback, which holds the image.
    return results


def serve() -> None:
    """Answer requests in a child process, until the parent closes the socket."""
    own_process()
    with socket.socket(fileno=sys.stdin.fileno()) as parent, suppress(EOFError, ConnectionError):
        _send(parent, "ready")
        while True:
            _send(parent, _decode_all(*_receive(parent)))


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
