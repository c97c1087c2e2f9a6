"""Finds timm's pretrained weights by name, and records which file was used."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME, PARTIAL_SUFFIX, atomic_write
from foveal.runtime.terminal import progress, say

FOLDER_VARIABLE = "FOVEAL_WEIGHTS"
CHUNK_BYTES = 2**24  # A dropped connection costs one chunk.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Part(NamedTuple):
    """The only tensors that are needed of a file: how their names start, and their file's hash."""

    prefix: str
    sha256: str


class Pin(NamedTuple):
    """The hub revision and the file hash of weights that a default uses."""

    revision: str
    sha256: str
    megabytes: int  # Of the download.
    part: Part | None = None


PINS = {
    "timm/resnet50.tv_in1k": Pin(
        "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
        102,
    ),
    "timm/vgg16.tv_in1k": Pin(
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
        553,
    ),
    "timm/vit_small_patch14_dinov2.lvd142m": Pin(
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
        88,
    ),
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": Pin(
        "331fb803779522b685cf942e15f914fb6741c1eb",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
        15,
    ),
    "google/siglip-base-patch16-224": Pin(
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
        "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
        372,
        Part("vision_model", "c8fab9e7f05dc2d1c48f3a6512e4d579d7ec8e92171908fcef02afabe7e86ab0"),
    ),
}


class WeightsUnavailable(FovealError):
    """The weights are not on this machine, and could not be downloaded."""


@dataclass(frozen=True)
class Origin:
    """Where weights came from. A file in $FOVEAL_WEIGHTS has no repository or revision."""

    name: str
    repository: str | None
    revision: str | None
    sha256: str


@dataclass(frozen=True)
class Weights:
    """A file of pretrained weights on this machine."""

    name: str
    file: Path
    repository: str | None = None  # Given when the file is in the hub's cache.
    revision: str | None = None
    cut_from: str | None = None  # If the file is a `Part`, the hash of the whole.

    def origin(self) -> Origin:
        # The hub's cache links each large file to a blob that is named by its SHA-256.
        is_linked = self.repository and self.file.is_symlink()
        sha256 = self.file.readlink().name if is_linked else self.cut_from or ""
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            sha256 = _sha256(self.file)
        # A part may have been copied to $FOVEAL_WEIGHTS. It counts as the file that it is from.
        wholes = {pin.part.sha256: pin.sha256 for pin in PINS.values() if pin.part}
        return Origin(self.name, self.repository, self.revision, wholes.get(sha256, sha256))


def check_weights_name(name: str) -> None:
    # Names also come from untrusted manifests and checkpoints, and must not act as paths.
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise FovealError(f"{name!r} is not the name of timm weights, such as vgg16.tv_in1k.")


def weights_file(name: str) -> Path:
    """The safetensors file for `name`."""
    return find_weights(name).file


def weights_digest(name: str) -> str:
    """The SHA-256 of `weights_file(name)`. A pinned file need not be downloaded for this."""
    if (pin := PINS.get(f"timm/{name}")) and not _local_file(name, ".safetensors"):
        return pin.sha256
    return find_weights(name).origin().sha256


def find_weights(
    name: str, repository: str | None = None, files: tuple[str, ...] = ("model.safetensors",)
) -> Weights:
    """The first of `files` in $FOVEAL_WEIGHTS, else in the hub's cache, else on the hub."""
    check_weights_name(name)
    for file in files:
        if local := _local_file(name, Path(file).suffix):
            return Weights(name, local)

    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = (repository or f"timm/{name}").partition("@")
    pin = PINS.get(repository)
    revision = pin.revision if pin else revision or "main"

    def in_cache(path: str, file: str) -> Weights:
        return Weights(name, Path(path), repository, Path(path.removesuffix(file)).name)

    for file in files:
        # Any cached revision with the pinned hash will do, and saves a download.
        for cached_revision in (revision, "main") if pin else (revision,):
            cached = try_to_load_from_cache(repository, file, revision=cached_revision)
            if isinstance(cached, str):
                weights = in_cache(cached, file)
                if not pin or weights.origin().sha256 == pin.sha256:
                    return weights
    if pin and pin.part and (path := _part_path(repository, revision, pin.part)).is_file():
        return Weights(name, path, repository, revision, pin.sha256)
    size = f" ({pin.megabytes} MB)" if pin else ""
    say(f"Downloading {repository}{size} from huggingface.co. This happens once.")
    for file in files:
        try:
            if pin and pin.part:
                path = _download_part(repository, revision, file, pin.part)
                return Weights(name, path, repository, revision, pin.sha256)
            return in_cache(hf_hub_download(repository, file, revision=revision), file)
        except FovealError:
            raise
        except Exception as error:  # The hub's versions raise unrelated network errors
            is_offline = isinstance(error, LocalEntryNotFoundError)
            if is_offline or not isinstance(error, EntryNotFoundError) or file == files[-1]:
                choices = ", or else ".join(f"{f} as {name}{Path(f).suffix}" for f in files)
                raise WeightsUnavailable(
                    f"Could not download the weights {repository} ({type(error).__name__}). From "
                    f"https://huggingface.co/{repository}/tree/{revision} save {choices} in a "
                    f"folder, and set {FOLDER_VARIABLE} to that folder."
                ) from error
    raise ValueError("No file was asked for.")


def _part_path(repository: str, revision: str, part: Part) -> Path:
    """A file in the hub's cache, so that the hub's own settings and tools apply to it."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    return folder / "snapshots" / revision / f"{part.prefix}.safetensors"


def _download_part(repository: str, revision: str, file: str, part: Part) -> Path:
    """Save a stretch of a safetensors file on the hub, under a header of its own."""
    from filelock import FileLock
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, http_backoff

    def read(start: int, size: int, retries: int = 5) -> bytes:
        response = http_backoff(
            "GET",
            hf_hub_url(repository, file, revision=revision),
            headers=build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            max_retries=retries,
        )
        response.raise_for_status()
        return response.content

    length = int.from_bytes(read(0, 8, retries=0), "little")  # With no network, stop at once.
    listed = sorted(json.loads(read(8, length)).items())
    tensors = {name: entry for name, entry in listed if name.startswith(part.prefix)}
    offsets = [offset for entry in tensors.values() for offset in entry["data_offsets"]]
    for entry in tensors.values():
        entry["data_offsets"] = [offset - min(offsets) for offset in entry["data_offsets"]]
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)  # So that the tensors are aligned.
    stretch = range(8 + length + min(offsets), 8 + length + max(offsets), CHUNK_BYTES)

    path = _part_path(repository, revision, part)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(LOCK_NAME)):
        if path.is_file():  # Another process has just fetched it.
            return path
        for leftover in path.parent.glob(f".*{PARTIAL_SUFFIX}"):  # Of a killed download.
            leftover.unlink()
        with atomic_write(path) as out, progress("Downloading", len(stretch)) as advance:
            out.write(len(header).to_bytes(8, "little") + header)
            for start in stretch:
                out.write(read(start, min(CHUNK_BYTES, stretch.stop - start)))
                advance(1)
            out.flush()
            if _sha256(Path(out.name)) != part.sha256:
                raise FovealError(f"The download of {repository} was damaged. Try again.")
    return path


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _local_file(name: str, suffix: str) -> Path | None:
    """The file in $FOVEAL_WEIGHTS, if there is one."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or not (file := Path(folder, name + suffix)).is_file():
        return None
    if suffix == ".safetensors":
        try:
            safe_open(file, "numpy")
        except SafetensorError:
            raise FovealError(
                f"{file} is not a whole safetensors file. Download it again."
            ) from None
    return file
