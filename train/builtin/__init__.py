"""The built-in models: heads on SigLIP that ship as checkpoints, each beside its data's terms."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from foveal.runtime.errors import check_choice

if TYPE_CHECKING:
    from foveal.train.checkpoints.checkpoint import Checkpoint

FOLDER = Path(__file__).parent
COMBINED = "builtin"
PARTS = ("beauty", "quality")
DESCRIPTIONS = {
    COMBINED: "beauty and quality combined, from 1 to 10; its beauty head is for research only",
    "beauty": "fitted on OASIS, from 1 to 7; for research only",
    "quality": "fitted on LIVE In the Wild, from 0 to 100",
}
NAMES = tuple(DESCRIPTIONS)


def heads_of(name: str | None) -> tuple[str, ...]:
    """The heads that the built-in model of this name holds. A run, whose name is None, has none."""
    return tuple(part for part in PARTS if name in (part, COMBINED))


def terms_of(name: str) -> str:
    """The terms of the data that a built-in model was fitted on."""
    return "\n".join((FOLDER / f"{head}-terms.txt").read_text("utf-8") for head in heads_of(name))


def load_builtin(name: str) -> Checkpoint:
    """Open "beauty", "quality", or "builtin", which combines them."""
    from foveal.train.checkpoints.checkpoint import (
        Checkpoint,  # Here, so that --help imports no torch.
    )

    check_choice("built-in model", name, NAMES)
    checkpoint = replace(Checkpoint.load(FOLDER / f"{name}.pt"), builtin=name)
    if name != COMBINED:
        return checkpoint
    parts = {part: load_builtin(part) for part in PARTS}
    # Signatures take most of the space, so only the parts' files hold them.
    trained_on = dict(photo for part in parts.values() for photo in part.trained_on.items())
    return replace(checkpoint, trained_on=trained_on, parts=parts)
