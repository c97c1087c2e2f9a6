"""Finds timm's pretrained weights, by name."""

import os
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from foveal.runtime.errors import FovealError

FOLDER_VARIABLE = "FOVEAL_WEIGHTS"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class WeightsUnavailable(FovealError):
    pass


def check_weights_name(name: str) -> None:
    # Names also come from strangers' manifests and checkpoints, and must not act as paths.
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise FovealError(f"{name!r} is not the name of timm weights, such as vgg16.tv_in1k.")


def weights_file(name: str) -> Path:
    """The safetensors file for `name`: from $FOVEAL_WEIGHTS, else the hub's cache, else the hub."""
    check_weights_name(name)
    if folder := os.environ.get(FOLDER_VARIABLE):
        supplied = Path(folder, f"{name}.safetensors")
        if supplied.is_file():
            try:
                safe_open(supplied, "numpy")
            except SafetensorError:
                raise FovealError(
                    f"{supplied} is not a whole safetensors file. Download it again."
                ) from None
            return supplied

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    source = f"timm/{name}", "model.safetensors"
    cached = try_to_load_from_cache(*source)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(*source))
    except Exception as error:  # The hub's versions raise unrelated network errors
        raise WeightsUnavailable(
            f"Could not download the weights timm/{name} ({type(error).__name__}). Save "
            f"https://huggingface.co/timm/{name}/resolve/main/model.safetensors as "
            f"{name}.safetensors in a folder, and set {FOLDER_VARIABLE} to that folder."
        ) from error
