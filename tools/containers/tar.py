"""Groups the members of a WebDataset tar into samples, and finds each sample's image."""

from collections.abc import Iterable, Iterator

from foveal.pipeline.decoding.formats import format_of
from foveal.pipeline.listing import SIDECAR_SUFFIXES, is_photo
from foveal.tools.containers.sample import Sample, TarMember, UniqueKeys
from foveal.tools.containers.tar_members import GZIP_SUFFIXES, read_members

TAR_SUFFIXES = (".tar", *GZIP_SUFFIXES)
# Of the views in a pack's sample, the first of these stands for the photo.
PHOTO_VIEWS = ("photo", "resized")


def is_tar(path: str) -> bool:
    return path.lower().endswith(TAR_SUFFIXES)


def read_tar(path: str) -> Iterator[Sample]:
    """Stream a tar's samples, each with all of its members."""
    unique = UniqueKeys()
    for key, members in _neighbours(read_members(path)):
        for name, image, own in _split(key, members):
            if image is None:
                yield Sample(name, None, "no image in the sample", own)
            else:
                content = None if image.problem else image.content
                yield Sample(unique(name), content, image.problem, own)


def _neighbours(members: Iterable[TarMember]) -> Iterator[tuple[str, list[TarMember]]]:
    """Runs of members with one key. A name that comes again starts a new run."""
    key, run = "", dict[str, TarMember]()
    for member in members:
        if _is_metadata(member.name):
            continue
        folder, slash, name = member.name.rpartition("/")
        own_key = folder + slash + name.partition(".")[0]  # As in WebDataset.
        if run and (own_key != key or member.name in run):
            yield key, [*run.values()]
            run = {}
        key, run[member.name] = own_key, member
    if run:
        yield key, [*run.values()]


def _is_metadata(name: str) -> bool:
    """Whether it is a hidden file, such as macOS's `._a.jpg`, or WebDataset's own `__index__`."""
    top = name.partition("/")[0]
    return name.rpartition("/")[2].startswith(".") or (top[:2] == top[-2:] == "__")


def _split(
    key: str, members: list[TarMember]
) -> Iterator[tuple[str, TarMember | None, list[TarMember]]]:
    """The key, image and members of each sample among neighbours that share a WebDataset key.

    That is one sample, unless it has several images and none is the main one. Then `a.1.jpg` and
    `a.2.jpg` each make one, with their own `a.1.txt` or `a.2.txt`, and both with `a.json`.
    """
    images = [m for m in members if is_photo(m.name)] or list(filter(_starts_as_photo, members))
    if (main := _main_image(key, images)) or not images:
        yield key, main, members
        return
    stems = [image.name.rpartition(".")[0] for image in images]
    owners = {*stems}
    by_owner: dict[str, list[int]] = {}
    for number, member in enumerate(members):
        stem = member.name
        while stem not in owners and stem != key:
            stem = stem.rpartition(".")[0] or key
        by_owner.setdefault(stem, []).append(number)
    shared = [] if key in owners else by_owner.get(key, [])
    for stem, image in zip(stems, images, strict=True):
        own = (members[number] for number in sorted(shared + by_owner.get(stem, [])))
        yield stem or key, image, [m for m in own if m is image or not is_photo(m.name)]


def _main_image(key: str, images: list[TarMember]) -> TarMember | None:
    """The only image, a pack's photo, or `a.jpg` beside the likes of `a.mask.png` and `a.png`."""
    if len(images) < 2:
        return images[0] if images else None
    fields = [image.name[len(key) + 1 :].rpartition(".")[0] for image in images]
    is_numbered = any(map(str.isdigit, "".join(fields)))
    for wanted in PHOTO_VIEWS if is_numbered else (*PHOTO_VIEWS, ""):
        if wanted in fields:
            found = (image for image, field in zip(images, fields, strict=True) if field == wanted)
            return min(found, key=lambda image: image.name.endswith(".png"))  # It may be a mask.
    return None


def _starts_as_photo(member: TarMember) -> bool:
    return not member.name.endswith(SIDECAR_SUFFIXES) and bool(format_of(member.content))
