"""The suffixes of photos' files."""

COMMON_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"),
    *(".tif", ".tiff", ".bmp", ".gif", ".heic", ".heif"),
)
RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq"),
    *(".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"),
    *(".rwl", ".sr2", ".srf", ".srw", ".x3f"),
)
PHOTO_SUFFIXES = (
    *COMMON_SUFFIXES,
    *RAW_SUFFIXES,
    *(".avif", ".hif", ".mpo", ".jif", ".apng", ".jxl", ".jxr", ".jp2", ".j2k", ".jpf", ".jpx"),
    *(".psd", ".psb", ".xcf", ".exr", ".tga", ".pcx", ".qoi", ".ppm", ".pgm", ".pnm"),
)


def is_photo(name: str) -> bool:
    """Whether a name has a photo's suffix."""
    return name.lower().endswith(PHOTO_SUFFIXES)
