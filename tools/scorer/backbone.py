"""A scorer's network, which is loaded only once a photo's features are not in the cache."""

import hashlib
import os
import platform
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.runtime.devices import backend_of, describe, has_fast_int8
from foveal.runtime.transfers import as_bytes
from foveal.runtime.weights import FOLDER_VARIABLE
from foveal.shards.recipe import INGEST, digest
from foveal.tools.scorer.cache import Cache
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.data.feature_cache import precision_on
from foveal.train.models import MODELS
from foveal.train.models.base import Features, Model
from foveal.train.models.inputs import model_input

INT8, MERGED = "int8", "int8-merged"
SOURCES = "pipeline", "runtime", "shards", "tools", "train"
LIBRARIES = ("numpy", "opencv-contrib-python-headless", "pillow-heif", "pillow", "rawpy", "timm")
KERNEL_VARIABLES = re.compile(r"(ATEN|DNNL|MKL|ONEDNN)_(?!NUM_THREADS)")


class Backbone:
    """Turns views into features, in the fastest precision that `asked` allows.

    It caches only for Foveal's models with a ridge head, as a user's code may read anything.
    `loaded` is the checkpoint's model on `device`, if the caller has it. It is left as it is.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        asked: str = "auto",
        cache: bool = False,
        loaded: Model | None = None,
    ) -> None:
        self.checkpoint, self.device, self._asked, card = checkpoint, device, asked, checkpoint.card
        self._loaded, self._lock = loaded, threading.Lock()
        self._model: Model | None = None
        # A head that `fit` made on merged tokens goes on getting them.
        self._merges = bool(checkpoint.builtin) or card.environment.get("precision") == MERGED
        # The weights tell, because importing the model's class can take seconds.
        is_ridge = {"whiten.mean", "head.1.weight"} <= checkpoint.weights.keys()
        self.has_ridge_head = is_ridge and card.settings.model in MODELS
        self.cache = Cache.open() if cache and self.has_ridge_head and not card.own_stages else None
        # Only loading shows which precision works, so the cache remembers it.
        self.precision = ((self.cache and self.cache.get(self._precision_key)) or b"").decode()
        if not self.precision:
            self.load()

    @cached_property
    def _precision_key(self) -> bytes:
        return hashlib.sha256(self.key + f"{self._asked} {self._merges}".encode()).digest()

    @cached_property
    def key(self) -> bytes:
        """A hash of all that decides the features of a decoded photo, besides `precision`."""
        card, device = self.checkpoint.card, self.device
        stages = {name: each for name, each in card.recipe.items() if name != INGEST}
        gpu = backend_of(device).is_accelerator and describe(device)
        # A host program may allow TF32 or bfloat16 in place of fp32.
        backends: Any = torch.backends  # Its type hints lack these flags.
        kernels = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
        path = gpu, [each.fp32_precision for each in kernels]
        facts = card.architecture, card.settings.input_size, stages, path, _machine(), _software()
        content = hashlib.sha256(digest(facts).encode())
        for name, tensor in self.checkpoint.weights.items():
            if name.partition(".")[0] not in Model.head_modules:
                content.update(as_bytes(tensor))
        return content.digest()

    def load(self) -> Model:
        with self._lock:
            if self._model is None:
                model = deepcopy(self._loaded) or self.checkpoint.model(self.device)
                # With other pretrained weights than the pinned ones, it would save those too.
                is_pinned = model.weights().keys() <= self.checkpoint.weights.keys()
                precision = "fp32" if self._asked == "fp32" else precision_on(self.device, model)
                if self._asked == "auto" and has_fast_int8(self.device) and model.quantize():
                    precision = MERGED if self._merges and model.merge_tokens() else INT8
                if self.cache and is_pinned:
                    self.cache.put(self._precision_key, precision.encode())
                if not is_pinned or self.precision not in ("", precision):
                    self.cache = None
                self._model, self.precision = model, precision
            return self._model

    def __call__(self, views: Mapping[str, Tensor]) -> Features:
        model = self.load()
        images = {name: model_input(name, views.__getitem__, torch) for name in model.inputs}
        # Beside int8 layers, the rest is fp32.
        return model.encode_inputs(images, in_fp32=not self.precision.startswith("bfloat16"))


def _machine() -> object:
    """What chooses the CPU's kernels, which each round in their own way, and any local weights."""
    cpu = platform.machine() + os.environ.get("PROCESSOR_IDENTIFIER", "")  # Set on Windows.
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        cpu = next((line for line in lines if line.startswith(("flags", "Features"))), cpu)
    folder = os.environ.get(FOLDER_VARIABLE)
    files = filter(Path.is_file, sorted(Path(folder).glob("*")) if folder else ())
    weights = [(file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return cpu, {k: v for k, v in os.environ.items() if KERNEL_VARIABLES.match(k)}, weights


@cache
def _software() -> str:
    """A hash of Foveal's code and shipped weights, and of the versions of the libraries."""
    content, root = hashlib.sha256(torch.__version__.encode()), Path(__file__).parents[2]
    content.update(
        str([each.version for n in LIBRARIES for each in distributions(name=n)]).encode()
    )
    for file in sorted(file for name in SOURCES for file in (root / name).rglob("*")):
        if file.suffix in (".py", ".safetensors"):
            content.update(file.read_bytes())
    return content.hexdigest()
