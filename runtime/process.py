"""Settings of the whole process, which Foveal changes only in its own commands and workers."""

import atexit
import ctypes
import gc
import logging
import platform
import warnings

MAX_PIXELS = 500_000_000
FULL_COLLECTION_INTERVAL = 1000  # In collections of the middle generation. The default is 10.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4

_owns_process = False


def own_process() -> None:
    """Mark this process as Foveal's own, rather than a program that imports Foveal."""
    global _owns_process
    if not _owns_process:
        # Importing torch and timm makes a million objects that stay. Searching them for garbage,
        # as they pile up and again at exit, would take over a second.
        gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_INTERVAL)
        atexit.register(gc.freeze)
    _owns_process = True


def configure_pillow() -> None:
    """Raise Pillow's size limits and silence its warnings, in Foveal's own processes only."""
    from PIL import Image, PngImagePlugin

    if _owns_process and Image.MAX_IMAGE_PIXELS != MAX_PIXELS:
        # Its warnings name no file, and are about metadata or a photo that is then skipped by name.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        logging.getLogger("PIL").addHandler(logging.NullHandler())
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # For long edit histories.
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Its own limit refuses a 200-megapixel phone's photos.


def tune_malloc() -> None:
    """Make glibc reuse freed memory, in Foveal's own processes only."""
    if _owns_process and platform.libc_ver()[0] == "glibc":
        # glibc hands each large tensor back to the kernel, and faults it in again a moment later.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_TOP_PAD, 2**26)  # The same, for the heaps of threads.
