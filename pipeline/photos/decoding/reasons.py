"""Why a photo is skipped, and whether the fault is the photo's or the machine's."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np
from PIL import Image

from foveal.runtime.process import MAX_PIXELS, configure_pillow

BROKEN = "truncated or corrupt"
CRASHES = "kills the worker that decodes it"
TOO_LARGE = f"over {MAX_PIXELS // 10**6} megapixels"
OUT_OF_MEMORY = "too large for this machine's memory"
NEEDS_HEIC = "HEIC needs `pip install 'foveal[heic]'`"
NEEDS_RAW = "camera raw needs `pip install 'foveal[raw]'`"
EXTRAS = {NEEDS_HEIC: "pillow_heif", NEEDS_RAW: "rawpy"}
# What Pillow raises for a damaged image.
DECODER_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, TypeError),
    *(LookupError, RuntimeError, struct.error),
)
MEMORY_MESSAGE = re.compile(r"(out of|[iu]nsufficient) memory|bad_alloc|decoder error -9", re.I)
DECODER_BYTES_PER_PIXEL = 8


class Rejected(Exception):
    """A photo that cannot be used. The message is a short reason, the same for all of its kind."""


def is_worth_retrying(reason: str) -> bool:
    """Whether a photo that was rejected for this reason may be read now, although unchanged."""
    if reason in EXTRAS:
        return find_spec(EXTRAS[reason]) is not None
    return reason.startswith(("missing", "unreadable", OUT_OF_MEMORY, CRASHES))


def import_extra(reason: str) -> ModuleType:
    """Import the optional decoder that `reason` names, or reject the photo for that reason."""
    try:
        return import_module(EXTRAS[reason])
    except ImportError:
        raise Rejected(reason) from None


def check_size(width: int, height: int) -> None:
    """Reject a photo that has too many pixels, before it is decoded."""
    if width * height > MAX_PIXELS:
        raise Rejected(TOO_LARGE)


@contextmanager
def rejecting_damage(pixels: int = 0) -> Iterator[None]:
    """Turn what a decoder raises into `Rejected`. Faults of the disk or of memory pass through."""
    configure_pillow()
    try:
        yield
    except (Rejected, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Rejected(TOO_LARGE) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        if MEMORY_MESSAGE.search(str(error)):
            raise MemoryError from error
        # Some decoders report a failed allocation as bad data. Then this one fails too.
        np.empty(DECODER_BYTES_PER_PIXEL * pixels, np.uint8)
        raise Rejected(BROKEN) from error
