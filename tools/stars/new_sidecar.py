"""Fills a new sidecar, since photo programs ignore a photo's keywords and title once it has one."""

import re

from PIL.ExifTags import Base as Tag

from foveal.pipeline.metadata import stars as tags
from foveal.pipeline.metadata.embedded import Embedded
from foveal.pipeline.metadata.stars import Metadata
from foveal.pipeline.metadata.xmp import Xmp

# An exported photo's edits would be applied again, and a copy of the rest could go out of date.
NOT_COPIED = (
    *("darktable:", "crs:", "foveal:", "tiff:Orientation", tags.OWNER_SUFFIX),
    *(tags.RATING, tags.ACDSEE_RATING, tags.PERCENT_RATING),
)
# Once a sidecar has one of these, Immich drops the time and the time zone in the photo's EXIF.
DATES = ("xmp:CreateDate", "exif:DateTime", "exif:GPSTimeStamp", "exif:GPSDateTime")
KEYWORDS = "dc:subject"
# A property's kind of array, its data set in IPTC's second record, and its EXIF and Windows tags.
DESCRIPTIONS = {
    KEYWORDS: ("Bag", 25, None, Tag.XPKeywords),
    "dc:title": ("Alt", 5, None, Tag.XPTitle),
    "dc:description": ("Alt", 120, Tag.ImageDescription, Tag.XPComment),
    "dc:creator": ("Seq", 80, Tag.Artist, Tag.XPAuthor),
    "dc:rights": ("Alt", 116, Tag.Copyright, None),
}
IPTC_CHARSETS, IPTC_KEYWORD_BYTES = ("utf-8", "cp1252", "mac-roman"), 64
NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def new_sidecar(metadata: Metadata) -> Xmp:
    """What photo.xmp says, else what the photo says, else what its raw file's sidecar says."""
    xmp, embedded = Xmp(), metadata.embedded
    for sidecar in metadata.sidecars:
        xmp.copy_from(sidecar.xmp, NOT_COPIED)
    xmp.copy_from(embedded.xmp, (*NOT_COPIED, KEYWORDS, *(DATES if embedded.exif else ())))
    for name, (kind, *_) in DESCRIPTIONS.items():
        if name not in xmp and (texts := _texts(embedded, name)):
            xmp.add_array(name, kind, texts[:1] if kind == "Alt" else texts)
    if metadata.raws_sidecar:
        xmp.copy_from(metadata.raws_sidecar.xmp, (*NOT_COPIED, *DATES))
    return xmp


def _texts(embedded: Embedded, name: str) -> list[str]:
    """A property's values in the photo's XMP, IPTC, EXIF and Windows tags, without repeats."""
    kind, number, exif_tag, windows_tag = DESCRIPTIONS[name]
    texts = embedded.xmp.items(name)
    # Programs repeat the XMP in IPTC, cut short and without the letters that its charset lacks.
    repeats = {
        text.encode(charset, "replace")[:IPTC_KEYWORD_BYTES]
        for text in texts
        for charset in IPTC_CHARSETS
    }
    texts += [_decode(v) for v in embedded.iptc.get((2, number), ()) if v not in repeats]
    if exif_tag and isinstance(text := embedded.exif.get(exif_tag), str):
        texts.append(_decode(text.encode("latin-1")))  # Pillow assumes Latin-1.
    if windows_tag and isinstance(value := embedded.exif.get(windows_tag), bytes):
        text = value.decode("utf-16-le", "replace")
        texts += [text] if kind == "Alt" else text.split(";")
    return list(dict.fromkeys(filter(None, (NOT_XML.sub(" ", text).strip() for text in texts))))


def _decode(value: bytes) -> str:
    """Many programs write UTF-8 without saying so, and other text is hardly ever valid UTF-8."""
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        is_cut_short = error.reason == "unexpected end of data" and len(value) >= IPTC_KEYWORD_BYTES
        return value[: error.start].decode() if is_cut_short else value.decode("cp1252", "replace")
