"""Reads and writes checkpoints and run.json. Loading them runs no code."""

import hashlib
import io
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError, check_format
from foveal.runtime.files import atomic_write, inside, write_if_changed
from foveal.runtime.run_files import BEST, SUMMARY
from foveal.runtime.transfers import as_bytes
from foveal.shards.copies.signatures import FLAT_SIGNATURE, SIGNATURE_BYTES
from foveal.shards.recipe import digest
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.own_code import advice_on_edit
from foveal.train.checkpoints.state import TrainState
from foveal.train.models import MODELS, model_class
from foveal.train.models.base import Model

FORMAT_VERSION = 3
DIGEST_BYTES = 8


@dataclass(frozen=True)
class Checkpoint:
    """The content of best.pt or last.pt."""

    card: Card
    weights: dict[str, torch.Tensor]
    trained_on: dict[str, bytes]  # Each training photo's digest and signature. No names are kept.
    cleared: list[str]  # Digests of the held-out photos that have no copy among those.
    validation_scores: list[float]
    resume: dict[str, Any] | None = None  # Progress, and in last.pt the optimizer's state.
    # These two are not saved: a built-in model's name, and the models that it combines.
    builtin: str | None = None
    parts: dict[str, "Checkpoint"] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        content = {
            "weights": self.weights,
            "validation_scores": self.validation_scores,
            "resume": self.resume,
            "format": FORMAT_VERSION,
            "card": json.loads(json.dumps(asdict(self.card))),
            "trained_on": _as_tensor(map(bytes.fromhex, self.trained_on), DIGEST_BYTES),
            "signatures": _as_tensor(self.trained_on.values(), SIGNATURE_BYTES),
            "cleared": _as_tensor(map(bytes.fromhex, self.cleared), DIGEST_BYTES),
        }
        # Through memory, because torch hides a full disk behind an error of its own.
        buffer = io.BytesIO()
        torch.save(content, buffer)
        with atomic_write(path) as file:
            file.write(buffer.getbuffer())

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> Self:
        """Open a checkpoint file, or a run's best one."""
        path = Path(run)
        if path.is_dir():
            path = inside(path, BEST)
        if not path.is_file():
            raise FovealError(
                f"There is no checkpoint at {path}. Give a folder from `train run` or `foveal fit`."
            )
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
            check_format(path, version := content.pop("format"), FORMAT_VERSION)
            content["card"] = Card.from_dict(content["card"], version)
            digests = [row.hex() for row in _as_rows(content["trained_on"])]
            if version == 1:
                content |= {"trained_on": dict.fromkeys(digests, FLAT_SIGNATURE), "cleared": []}
            else:
                signatures = _as_rows(content.pop("signatures"))
                content["trained_on"] = dict(zip(digests, signatures, strict=True))
                content["cleared"] = [row.hex() for row in _as_rows(content["cleared"])]
            return cls(**content)
        except (FovealError, PermissionError, MemoryError):
            raise
        except Exception:  # noqa: BLE001 - a damaged pickle can raise any error
            raise FovealError(f"{path} is damaged, or is not a Foveal checkpoint.") from None

    def train_state(self) -> TrainState:
        return TrainState.from_dict(self.resume["progress"]) if self.resume else TrainState()

    def digest(self) -> str:
        """A short hash of the weights."""
        content = hashlib.sha256()
        for tensor in self.weights.values():
            content.update(as_bytes(tensor))
        return content.hexdigest()[:16]

    def identity(self) -> str:
        """A short hash of all that decides its scores, with the user's code as it is now."""
        card, settings = self.card, self.card.settings
        code = [] if settings.model in MODELS else [plugins.identity("model", settings.model)]
        code += [plugins.identity("stage", path) for path in card.own_stages]
        architecture = tuple(card.architecture.values())
        parts = [part.digest() for part in self.parts.values()]
        scale = str(card.task.scale)
        digests = [each.digest for each in code]
        return digest([self.digest(), parts, architecture, scale, card.recipe, digests])[:16]

    def model(self, device: torch.device) -> Model:
        """Build the model with these weights, ready to predict on `device`."""
        settings = self.card.settings
        with torch.random.fork_rng(devices=[]):  # Leave the calling program's random state alone.
            model = model_class(settings)(settings, self.card.task.outputs)
        self.load_into(model)
        if advice := advice_on_edit("model", settings.model, self.card.own_code):
            raise FovealError(
                f"The code of {settings.model} has been edited since the run was trained, so its "
                f"predictions may differ. Undo the edit, or train again. {advice}"
            )
        model.to_device(device)
        return model

    def load_into(self, model: Model) -> None:
        try:
            model.load_weights(self.weights)
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
            reason = str(error).splitlines()[1].strip(" \t.")
            raise FovealError(
                f"The checkpoint's weights do not fit {self.card.settings.model} ({reason}). "
                "Use the code that trained it, or train again in a new folder."
            ) from None


def write_summary(folder: Path, card: Card, state: TrainState) -> None:
    """Write run.json: a run's card and progress, without its weights."""
    summary = {"format": FORMAT_VERSION, "card": asdict(card), "progress": asdict(state)}
    write_if_changed(inside(folder, SUMMARY), json.dumps(summary, indent=2).encode())


def read_summary(folder: Path) -> tuple[Card, TrainState]:
    try:
        summary = json.loads(inside(folder, SUMMARY).read_bytes())
        check_format(folder, summary["format"], FORMAT_VERSION)
        card = Card.from_dict(summary["card"], summary["format"])
        return card, TrainState.from_dict(summary["progress"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FovealError(
            f"{folder} holds a {SUMMARY} that is not Foveal's. Give --out a new or empty folder."
        ) from None


def _as_tensor(rows: Iterable[bytes], width: int) -> torch.Tensor:
    return torch.tensor(np.frombuffer(b"".join(rows), np.uint8).reshape(-1, width))


def _as_rows(tensor: torch.Tensor) -> list[bytes]:
    return [row.tobytes() for row in tensor.numpy()]
