"""Finds the rating that a person gave a photo, in its XMP sidecars or in the photo itself."""

import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from PIL.ExifTags import Base as Tag

from foveal.pipeline.metadata.embedded import Embedded, read_embedded
from foveal.pipeline.metadata.xmp import BadXmp, Xmp
from foveal.pipeline.photos.decoding.reasons import Rejected
from foveal.runtime.photo_formats import RAW_SUFFIXES, is_photo
from foveal.runtime.text import pluralize, summarize_names

RATING = "xmp:Rating"
# What Foveal last set the rating to, and the ratings that it has replaced. darktable, digiKam and
# ExifTool keep properties that they do not know, so a rating that differs was set by someone else.
OWN_STARS, REPLACED_STARS = "foveal:Stars", "foveal:Replaced"
# The rating that a person was seen to set in this file. From then on, its ratings are theirs.
YOURS = "foveal:Yours"
YOURS_IN_PHOTO = "foveal:YoursInPhoto"  # The same for the photo, which Foveal never changes.
CHOSEN = "foveal:Chosen"  # The last rating that came from a file of choices.
UNDONE_REJECTION = "-1 undone"  # The value of CHOSEN once the person has taken a rejection back.
OWNER_SUFFIX = "photoshop:SidecarForExtension"  # Which of the photos of one name photo.xmp is for.
DARKTABLE = "darktable:xmp_version"
ACDSEE_RATING, PERCENT_RATING = "acdsee:rating", "MicrosoftPhoto:Rating"
REJECT_FLAGS = {"digiKam:PickLabel": "1", "xmpDM:pick": "-1", "xmpDM:good": "false"}
# RawTherapee, ART, RapidRAW and DxO PhotoLab keep ratings in sidecars that are not XMP.
OTHER_SUFFIXES = (".pp3", ".arp", ".rrdata", ".dop")
OTHER_STARS = re.compile(rb'(^[ \t]*(Rank|Rating) ?=|"rating"\s*:)\s*[1-5]', re.MULTILINE)
OTHER_REJECTION = re.compile(rb"^InTrash=true", re.MULTILINE)
MAX_SIDECAR_BYTES = 2**26
THREADS = 8


class Kind(Enum):
    """What a photo's metadata says. Each value completes "3 photos ..."."""

    STARS = "with your stars"
    REJECTED = "that you rejected"
    CLEARED = "whose stars from Foveal you removed"
    FOVEAL = "with Foveal's stars"
    NONE = "with no stars"
    DEFAULT = "with the one star that darktable gives on import"
    STALE = "with earlier stars that darktable may have put back"
    CONFLICT = "with ratings that disagree"
    SHARED = "with a rated sidecar that fits several photos"
    ELSEWHERE = "with stars in another program's sidecar"
    UNREADABLE = "whose rating cannot be read"


UNRATED = (Kind.NONE, Kind.FOVEAL)
CERTAIN = (Kind.STARS, Kind.REJECTED, Kind.CLEARED)
ADVICE = {
    Kind.DEFAULT: "Give --one-star unrated or, if you set them, --one-star score.",
    Kind.STALE: "If they are yours, run `foveal stars --claim` on those photos.",
    Kind.CONFLICT: "Make each photo and its sidecars agree.",
    Kind.SHARED: "Name the sidecar after its photo, as in photo.jpg.xmp.",
    Kind.ELSEWHERE: "To learn from those stars, set them in XMP too.",
    Kind.UNREADABLE: "Check those files.",
}


class Rating(NamedTuple):
    kind: Kind
    stars: float | None = None  # As XMP has it: -1 is rejected, and 0 is unrated.
    detail: str = ""  # Which file is at fault, and why.


@dataclass(frozen=True)
class Sidecar:
    path: Path
    xmp: Xmp
    rating: Rating
    is_shared: bool  # As IMG_1.xmp is, by IMG_1.CR2 and IMG_1.JPG.

    @property
    def holds_choice(self) -> bool:
        return self.xmp.get(CHOSEN) == self.xmp.get(RATING) != ""


@dataclass(frozen=True)
class Metadata:
    """A photo's rating, and what it was read from."""

    rating: Rating
    sidecars: list[Sidecar]
    embedded: Embedded
    raws_sidecar: Sidecar | None = None  # Adobe's photo.xmp, if it is for this JPEG's raw file.

    @property
    def is_rejected_by_choice(self) -> bool:
        """Whether the rejection came from a file of choices, so that a later one can undo it."""
        chosen = [each.xmp.get(CHOSEN) for each in self.sidecars if each.holds_choice]
        return self.rating.kind is Kind.REJECTED and "-1" in chosen


class RatingReader:
    """`one_star` says whether darktable's one star is a `score`, `unrated`, or not known."""

    def __init__(self, one_star: str | None = None) -> None:
        self._one_star = one_star
        self._stems: dict[Path, dict[str, list[str]]] = {}

    def read(self, photo: Path) -> Metadata:
        embedded, sidecars = Embedded(), []
        try:
            embedded = read_embedded(photo)
            inside = self._rating(embedded, embedded.xmp)
        except (BadXmp, Rejected, OSError) as error:
            inside = _unreadable(photo, error)
        raws_sidecar = None
        try:
            for path in _sidecar_paths(photo):
                sidecar = self._read_sidecar(path, photo, embedded)
                owner = _owner(sidecar, photo)
                if owner == photo.name.lower():
                    sidecars.append(sidecar)
                elif _is_raw(owner) and owner in map(str.lower, self.namesakes(photo)):
                    raws_sidecar = sidecar
            if inside.kind is Kind.FOVEAL and any(YOURS_IN_PHOTO in s.xmp for s in sidecars):
                inside = inside._replace(kind=Kind.STARS)
            current = [one for one in sidecars if not _is_outdated(one, sidecars)] or sidecars
            rating = _combine([sidecar.rating for sidecar in current], inside)
            # A choice replaces no rating in the photo, so one that differs may be the later.
            is_rerated = inside.kind is Kind.STARS and inside.stars != rating.stars
            if is_rerated and any(sidecar.holds_choice for sidecar in current):
                rating = Rating(Kind.CONFLICT)
            if rating.kind in UNRATED and raws_sidecar and raws_sidecar.rating.kind not in UNRATED:
                rating = raws_sidecar.rating
            for path in map(Path, filter(os.path.isfile, (f"{photo}{s}" for s in OTHER_SUFFIXES))):
                rating = _with_other_sidecar(rating, path)
        except (BadXmp, OSError) as error:
            return Metadata(_unreadable(path, error), [], embedded)
        return Metadata(rating, sidecars, embedded, raws_sidecar)

    def _read_sidecar(self, path: Path, photo: Path, embedded: Embedded) -> Sidecar:
        xmp = Xmp(_read(path))
        # darktable copies a photo's rating into its sidecar, but not Foveal's record of it.
        record = embedded.xmp if DARKTABLE in xmp and OWN_STARS not in xmp else xmp
        rating = self._rating(Embedded(xmp), record)
        others = self.namesakes(photo) if path.stem != photo.name else []
        # A raw file and its JPEG are one picture, but a JPEG and a PNG need not be.
        developed = [name for name in others if not _is_raw(name)]
        is_unclear = developed and not _is_raw(photo.name) and not xmp.get(OWNER_SUFFIX)
        if is_unclear and rating.kind not in UNRATED:
            rating = rating._replace(kind=Kind.SHARED)
        return Sidecar(path, xmp, rating, bool(others))

    def _rating(self, source: Embedded, record: Xmp) -> Rating:
        """What one file says. `record` holds what Foveal wrote there."""
        xmp, own = source.xmp, _number(record.get(OWN_STARS))
        yours = _number(xmp.get(YOURS) or record.get(YOURS))
        # Beside Foveal's record, the other tags can only be copies of earlier stars.
        stars = _first_rating(source) if own is None else _number(xmp.get(RATING)) or 0
        if any(xmp.get(name).lower() == value for name, value in REJECT_FLAGS.items()):
            return Rating(Kind.REJECTED, -1)
        if stars is not None and not (stars in (-1, 0) or 1 <= stars <= 5):
            raise BadXmp(f"a rating of {stars:g} is not 1 to 5 stars")
        if own is not None and stars == own and yours is None:
            return Rating(Kind.FOVEAL, stars)
        if not stars:
            is_new = own is None and yours is None
            return Rating(Kind.NONE, stars) if is_new else Rating(Kind.CLEARED, 0)
        if DARKTABLE in xmp and stars not in (own, yours):
            # darktable writes from its database, which may not have seen Foveal's last stars.
            is_stale = stars in map(_number, record.get(REPLACED_STARS).split())
            is_default = stars == 1 and yours is None and (own is None or is_stale)
            if is_default and self._one_star == "unrated":
                return Rating(Kind.NONE)
            if is_stale or (is_default and not self._one_star):
                return Rating(Kind.STALE if is_stale else Kind.DEFAULT, stars)
        return Rating(Kind.REJECTED if stars < 0 else Kind.STARS, stars)

    def namesakes(self, photo: Path) -> list[str]:
        """The other photos in its folder whose names differ only in their suffix."""
        if photo.parent not in self._stems:
            stems = defaultdict(list)
            for file in photo.parent.iterdir():
                if is_photo(file.name):
                    stems[file.stem].append(file.name)
            self._stems[photo.parent] = stems
        return [name for name in self._stems[photo.parent][photo.stem] if name != photo.name]


def _sidecar_paths(photo: Path) -> list[Path]:
    """Those of photo.jpg.xmp and photo.xmp that exist."""
    # Beside a.jpg and a.jpg.png, a.jpg.xmp is the first one's.
    has_stem = photo.suffix and not os.path.isfile(photo.parent / photo.stem)  # noqa: PTH113
    paths = []
    for name in (photo.name, photo.stem) if has_stem else (photo.name,):
        spellings = (photo.with_name(name + suffix) for suffix in (".xmp", ".XMP"))
        if path := next(filter(os.path.lexists, spellings), None):
            paths.append(path)
    return paths


def _read(sidecar: Path) -> bytes:
    if not sidecar.is_file():
        raise BadXmp("not a file")
    if sidecar.stat().st_size > MAX_SIDECAR_BYTES:
        raise BadXmp(f"over {MAX_SIDECAR_BYTES >> 20} MiB")
    return sidecar.read_bytes()


def _owner(sidecar: Sidecar, photo: Path) -> str:
    """The name, in lower case, of the photo that this sidecar is for."""
    suffix = sidecar.path.stem != photo.name and sidecar.xmp.get(OWNER_SUFFIX)
    return (f"{photo.stem}.{suffix}" if suffix else photo.name).lower()


def _with_other_sidecar(rating: Rating, path: Path) -> Rating:
    """Its stars are never learnt from, since the program may have copied them from Foveal's."""
    content = _read(path)
    if OTHER_REJECTION.search(content):
        return Rating(Kind.REJECTED, -1)
    if rating.kind in UNRATED and OTHER_STARS.search(content):
        return Rating(Kind.ELSEWHERE, None, str(path))
    return rating


def _is_outdated(sidecar: Sidecar, sidecars: list[Sidecar]) -> bool:
    """Whether both sidecars had this rating, and the person has since changed the other one."""
    stars, yours = sidecar.rating.stars, sidecar.xmp.get(CHOSEN) or sidecar.xmp.get(YOURS)
    changed = [other.xmp for other in sidecars if other.rating.stars != stars]
    records = [xmp.get(name) for xmp in changed for name in (CHOSEN, YOURS, OWN_STARS)]
    return stars is not None and yours == f"{stars:g}" and yours in records


def _combine(sidecars: list[Rating], inside: Rating) -> Rating:
    """A person's rating in a sidecar overrides the photo's, as in darktable and digiKam."""
    if rated := [rating for rating in sidecars if rating.kind not in UNRATED]:
        if any(rating.kind is Kind.REJECTED for rating in rated):
            return Rating(Kind.REJECTED, -1)
        if len({rating.stars for rating in rated}) > 1:
            return Rating(Kind.CONFLICT)
        agreeing = (rating for rating in (*rated, inside) if rating.stars == rated[0].stars)
        return next((rating for rating in agreeing if rating.kind in CERTAIN), rated[0])
    if inside.kind is Kind.STARS and Rating(Kind.NONE, 0) in sidecars:
        return Rating(Kind.CONFLICT)  # The 0 may be a program's default, or stars taken away.
    if inside.kind not in UNRATED:
        return inside
    return next((rating for rating in sidecars if rating.kind is Kind.FOVEAL), inside)


def _first_rating(source: Embedded) -> float | None:
    """The first rating other than 0, in the order in which digiKam reads the tags."""
    xmp, exif = source.xmp, source.exif
    ratings = [
        _number(xmp.get(RATING)),
        _number(xmp.get(ACDSEE_RATING)),
        _from_percent(_number(xmp.get(PERCENT_RATING))),
        _number(str(exif.get(Tag.Rating, ""))),
        _from_percent(_number(str(exif.get(Tag.RatingPercent, "")))),
    ]
    return next(filter(None, ratings), ratings[0])


def _from_percent(percent: float | None) -> float | None:
    """Windows writes 1, 25, 50, 75 and 99 for one to five stars."""
    return round(percent / 25) + 1 if percent and 0 < percent <= 100 else None


def _number(text: str) -> float | None:
    try:
        if not text or math.isfinite(float(text)):
            return float(text) if text else None
    except ValueError:
        pass
    raise BadXmp(f"the rating {text[:20]!r} is not a number")


def _is_raw(name: str) -> bool:
    return name.lower().endswith(RAW_SUFFIXES)


def _unreadable(path: Path, error: Exception) -> Rating:
    reason = error.strerror if isinstance(error, OSError) else error
    return Rating(Kind.UNREADABLE, None, f"{path} ({reason})")


class Tally:
    """The photos of each kind, for telling the user."""

    def __init__(self) -> None:
        self.names: dict[Kind, list[str]] = {kind: [] for kind in Kind}

    def add(self, photo: object, rating: Rating) -> None:
        self.names[rating.kind].append(rating.detail or str(photo))

    def counts(self, *kinds: Kind) -> str:
        """Such as "3 photos with your stars, 1 photo that you rejected"."""
        present = filter(self.names.get, kinds)
        return ", ".join(f"{pluralize(len(self.names[k]), 'photo')} {k.value}" for k in present)

    def doubts(self) -> list[str]:
        """For each kind that is not clearly rated or unrated: the count, names and what to do."""
        lines = []
        for kind, advice in ADVICE.items():
            if names := self.names[kind]:
                shown = 3 if kind is Kind.DEFAULT else 20
                lines.append(f"{self.counts(kind)}: {summarize_names(names, shown)}. {advice}")
        return lines
