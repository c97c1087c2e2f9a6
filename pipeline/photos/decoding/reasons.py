"""Why a photo is skipped, and whether the fault is the photo's or the machine's."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np
from PIL import Image

from foveal.runtime.process import MAX_PIXELS, configure_pillow

# What Pillow raises for a damaged image.
DECODER_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, TypeError),
    *(LookupError, RuntimeError, struct.error),
)
MEMORY_MESSAGE = re.compile(r"(out of|[iu]nsufficient) memory|bad_alloc|decoder error -9", re.I)
DECODER_BYTES_PER_PIXEL = 8


class Reason(StrEnum):
    """The reasons that code acts on. Receipts store the names, so only the values may change."""

    BROKEN = "truncated or corrupt"
    TOO_LARGE = f"over {MAX_PIXELS // 10**6} megapixels"
    MISSING = "missing"
    UNREADABLE = "unreadable"
    OUT_OF_MEMORY = "too large for this machine's memory"
    CRASHES = "kills the worker that decodes it"
    NEEDS_HEIC = "HEIC needs `pip install 'foveal[heic]'`"
    NEEDS_RAW = "camera raw needs `pip install 'foveal[raw]'`"


EXTRAS = {Reason.NEEDS_HEIC: "pillow_heif", Reason.NEEDS_RAW: "rawpy"}
TEMPORARY = (Reason.MISSING, Reason.UNREADABLE, Reason.OUT_OF_MEMORY, Reason.CRASHES)
# Receipts from 0.2.0 and earlier have no codes, only messages that start with these words.
OLD_MESSAGES = {
    "missing": Reason.MISSING,
    "unreadable": Reason.UNREADABLE,
    "too large for this machine": Reason.OUT_OF_MEMORY,
    "kills the worker": Reason.CRASHES,
    "HEIC needs": Reason.NEEDS_HEIC,
    "camera raw needs": Reason.NEEDS_RAW,
}


class Rejected(Exception):
    """A photo that cannot be used. The message is a short reason, the same for all of its kind."""

    def __init__(self, reason: Reason | str, detail: str | None = None) -> None:
        super().__init__(f"{reason} ({detail})" if detail else str(reason))
        self.reason = reason if isinstance(reason, Reason) else None

    @property
    def code(self) -> str:
        """What a receipt records. It is empty for a reason that no code acts on."""
        return self.reason.name if self.reason else ""


def is_worth_retrying(message: str, code: str | None = None) -> bool:
    """Whether a photo that a receipt records as skipped may be read now, although unchanged."""
    if code is None:
        code = next(
            (old.name for text, old in OLD_MESSAGES.items() if message.startswith(text)), ""
        )
    reason = Reason.__members__.get(code)
    return find_spec(EXTRAS[reason]) is not None if reason in EXTRAS else reason in TEMPORARY


def import_extra(reason: Reason) -> ModuleType:
    """Import the optional decoder that `reason` names, or reject the photo for that reason."""
    try:
        return import_module(EXTRAS[reason])
    except ImportError:
        raise Rejected(reason) from None


def check_size(width: int, height: int) -> None:
    """Reject a photo that has too many pixels, before it is decoded."""
    if width * height > MAX_PIXELS:
        raise Rejected(Reason.TOO_LARGE)


@contextmanager
def rejecting_damage(pixels: int = 0) -> Iterator[None]:
    """Turn what a decoder raises into `Rejected`. Faults of the disk or of memory pass through."""
    configure_pillow()
    try:
        yield
    except (Rejected, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Rejected(Reason.TOO_LARGE) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        if MEMORY_MESSAGE.search(str(error)):
            raise MemoryError from error
        # Some decoders report a failed allocation as bad data. Then this one fails too.
        np.empty(DECODER_BYTES_PER_PIXEL * pixels, np.uint8)
        raise Rejected(Reason.BROKEN) from error
