"""Groups the members of a WebDataset tar into samples, and finds each sample's image."""

import re
from collections.abc import Iterable, Iterator

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import SIDECAR_SUFFIXES, format_of, is_photo, without_suffix
from foveal.shards.containers.sample import Sample, TarMember, UniqueKeys
from foveal.shards.containers.tar_members import GZIP_SUFFIXES, read_members

TAR_SUFFIXES = (".tar", *GZIP_SUFFIXES)
# Of the views in a pack's sample, the first of these stands for the photo.
PHOTO_VIEWS = ("photo", "resized")
MASK = re.compile(r"\.(mask|seg|depth|alpha|normal|label)s?\.(png|tiff?|exr)$", re.IGNORECASE)
# Neighbours that pass both limits are a series, such as `frame.0001.jpg` onwards, and no sample.
SERIES_IMAGES, SERIES_BYTES = 16, 32 << 20
SHARES_KEY = "shares its key with the image that was scored, so unpack the tar to score it"


def is_tar(path: str) -> bool:
    return path.lower().endswith(TAR_SUFFIXES)


def read_tar(path: str) -> Iterator[Sample]:
    """Stream a tar's samples. An image that is not scored, and is no mask or view, is named."""
    unique, first_images = UniqueKeys(), dict[str, str]()
    for key, members, is_series in _neighbours(read_members(path)):
        found = [m for m in members if is_photo(m.name)] or list(filter(_starts_as_photo, members))
        images = {m.name: m for m in found if not MASK.search(m.name)}
        main = None if is_series else _main_image(list(images))
        # Of `a.jpg` and `a.png`, the second may be a mask.
        by_stem: dict[str, str] = {}
        for name in [main] if main else sorted(images, key=_is_png):
            by_stem.setdefault(without_suffix(name), name)
        if not images:
            yield Sample(key, None, "no image in the sample", members)
        for name, image in images.items():
            if (scored := main or by_stem[without_suffix(name)]) != name:
                if not (_field(scored) in PHOTO_VIEWS and _field(name)):
                    yield Sample(name, None, SHARES_KEY, members)
                continue
            first = first_images.setdefault(key, name)
            if first not in images and not is_series and _main_image([first, name]):
                raise FovealError(
                    f"{path} has {first} and {name} apart, so one may be a mask. Unpack it, and "
                    "score the files or pack them again with `tar --sort=name`."
                )
            is_alone = len(found) == 1 and not is_series
            is_main = main and _field(main) in (*PHOTO_VIEWS, "")
            own_key = key if is_alone or is_main else without_suffix(name)
            content = None if image.problem else image.content
            yield Sample(unique(own_key), content, image.problem, members, name)


def split_name(name: str) -> tuple[str, str]:
    """A member's WebDataset key, and what follows its dot."""
    folder, slash, file = name.rpartition("/")
    stem, _, part = file.partition(".")
    return folder + slash + stem, part


def _neighbours(members: Iterable[TarMember]) -> Iterator[tuple[str, list[TarMember], bool]]:
    """Runs of members with one key, and whether each is a piece of a series.

    A name that comes again starts a new run. A series comes in pieces, to keep memory flat.
    """
    key, run, stems, size, is_series = "", dict[str, TarMember](), set[str](), 0, False
    for member in members:
        if _is_metadata(name := member.name):
            continue
        own_key = split_name(name)[0]
        stem = without_suffix(name) if is_photo(name) else None
        ends = own_key != key or name in run
        is_full = (
            size > SERIES_BYTES
            and len(stems) >= SERIES_IMAGES
            and not (ends or stem is None or stem in stems)
            and stems.isdisjoint(f"{key}.{view}" for view in PHOTO_VIEWS)
        )
        if run and (ends or is_full):
            yield key, [*run.values()], is_series or is_full
            run, stems, size, is_series = {}, set(), 0, is_full
        key, run[name] = own_key, member
        size += len(member.content)
        if stem:
            stems.add(stem)
    if run:
        yield key, [*run.values()], is_series


def _is_metadata(name: str) -> bool:
    """Whether it is a hidden file, such as macOS's `._a.jpg`, or WebDataset's own `__index__`."""
    top = name.partition("/")[0]
    return name.rpartition("/")[2].startswith(".") or (top.startswith("__") and top.endswith("__"))


def _main_image(images: list[str]) -> str | None:
    """The only image, a pack's photo, or `a.jpg` beside the likes of `a.edges.png` and `a.png`."""
    if len(images) < 2:
        return images[0] if images else None
    fields = list(map(_field, images))
    is_numbered = any(map(str.isdigit, "".join(fields)))
    for wanted in PHOTO_VIEWS if is_numbered else (*PHOTO_VIEWS, ""):
        if wanted in fields:
            return min((name for name in images if _field(name) == wanted), key=_is_png)
    return None


def _field(name: str) -> str:
    """What lies between a member's key and its suffix."""
    return split_name(name)[1].rpartition(".")[0]


def _is_png(name: str) -> bool:
    return name.endswith(".png")


def _starts_as_photo(member: TarMember) -> bool:
    return not member.name.endswith(SIDECAR_SUFFIXES) and bool(format_of(member.content))
