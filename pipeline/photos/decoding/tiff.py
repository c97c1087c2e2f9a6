"""Reads the kinds of TIFF that Pillow misreads or refuses, and tells camera raw from TIFF."""

from typing import Any, BinaryIO

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from foveal.pipeline.photos.decoding.colour import to_eight_bits
from foveal.pipeline.photos.decoding.exif import Tags, read_directory
from foveal.pipeline.photos.decoding.reasons import Reason, Rejected, check_size, rejecting_damage

RGB, SEPARATE_PLANES, FLOAT, REDUCED_COPY = 2, 2, 3, 1
SENSOR_PHOTOMETRICS = (32803, 34892)  # A mosaic, and linear raw.
SENSOR_COMPRESSIONS = (32767, 32769, 32770, 32772, 34713, 65000, 65535)  # Camera makers' own.
MAX_DIRECTORIES = 8
UNSUPPORTED = "TIFF with unsupported samples or compression: export it as 8-bit or 16-bit RGB"


class _LibtiffImageFile(TiffImagePlugin.TiffImageFile):
    """Always decodes with libtiff. Pillow's own decoder assumes that planes are 8-bit."""

    use_load_libtiff: Any = property(lambda self: True, lambda self, value: None)


def directories(file: BinaryIO) -> list[Tags]:
    """The first directory, and those that it points to."""
    first = read_directory(file)
    offsets = [*_values(first, Tag.SubIFDs), first.next][:MAX_DIRECTORIES]
    return [first, *(read_directory(file, offset) for offset in offsets if offset)]


def coded_spans(tags: Tags) -> list[tuple[int, int]]:
    """The offset and length of each strip or tile of a directory's image."""
    offsets = _values(tags, Tag.StripOffsets) or _values(tags, Tag.TileOffsets)
    lengths = _values(tags, Tag.StripByteCounts) or _values(tags, Tag.TileByteCounts)
    return list(zip(offsets, lengths, strict=True))


def is_camera_raw(file: BinaryIO) -> bool:
    """Most raw files are TIFFs that start with a thumbnail, and hold the sensor's data later."""
    first, *others = directories(file)
    for tags in first, *others:
        photometric = tags.get(Tag.PhotometricInterpretation)
        if photometric in SENSOR_PHOTOMETRICS or tags.get(Tag.Compression) in SENSOR_COMPRESSIONS:
            return True
    is_thumbnail = first.get(Tag.NewSubfileType) == REDUCED_COPY and Tag.SubIFDs in first
    return is_thumbnail and (Tag.Make in first or Tag.DNGVersion in first)


def read(file: BinaryIO) -> Image.Image:
    """Decode a TIFF, including those with float or 12-bit samples, or separate planes."""
    tags = read_directory(file)
    if Tag.StripOffsets not in tags and Tag.TileOffsets not in tags:
        raise Rejected(Reason.BROKEN)
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    check_size(width, height)
    bits = set(_values(tags, Tag.BitsPerSample))
    has_planes = tags.get(Tag.PlanarConfiguration) == SEPARATE_PLANES
    is_rgb = tags.get(Tag.PhotometricInterpretation) == RGB
    file.seek(0)
    with rejecting_damage(width * height):
        if is_rgb and FLOAT in _values(tags, Tag.SampleFormat) and bits == {32} and not has_planes:
            return _float_rgb(file.read(), tags)
        try:
            image = (_LibtiffImageFile if has_planes else TiffImagePlugin.TiffImageFile)(file)
        except SyntaxError:
            raise Rejected(UNSUPPORTED) from None
        image.load()
    if bits == {12}:  # Pillow gives these as 16-bit, without scaling them.
        return _to_image(np.asarray(image, np.float32) / 4095, tags)
    return image


def _float_rgb(content: bytes, tags: Tags) -> Image.Image:
    import cv2  # Here, since few photos need it and it is slow to import.

    levels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if levels is None:
        raise ValueError(Reason.BROKEN)
    return _to_image(levels[..., [2, 1, 0, 3][: levels.shape[2]]], tags)


def _to_image(levels: Any, tags: Tags) -> Image.Image:
    image = to_eight_bits(levels)
    image.info["icc_profile"] = tags.get(Tag.InterColorProfile)
    return image


def _values(tags: Tags, tag: int) -> tuple[int, ...]:
    values = tags.get(tag, ())
    return values if isinstance(values, tuple) else (values,)
