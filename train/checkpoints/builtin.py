"""Opens the built-in models. Their names and files are in train/builtin/."""

from dataclasses import replace

from torch import nn

from foveal.runtime.errors import check_choice
from foveal.train.builtin import FOLDER, NAMES, heads_of, part_files
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.models.ridge.head import SavedHead


def load_builtin(name: str) -> Checkpoint:
    """Open "beauty" or "quality", or else "builtin" or "fast", which combine the two."""
    check_choice("built-in model", name, NAMES)
    checkpoint = replace(Checkpoint.load(FOLDER / f"{name}.pt"), builtin=name)
    if not (files := part_files(name)):
        return checkpoint
    parts = {part: Checkpoint.load(FOLDER / f"{file}.pt") for part, file in files.items()}
    # Signatures take most of the space, so only the parts' files hold them.
    trained_on = dict(photo for part in parts.values() for photo in part.trained_on.items())
    return replace(checkpoint, trained_on=trained_on, parts=parts)


def load_heads(checkpoint: Checkpoint) -> nn.ModuleDict:
    """A built-in model's heads by name, each of which gives a score of its own. A run has none."""
    heads = nn.ModuleDict()
    for name in heads_of(checkpoint.builtin):
        part = checkpoint.parts.get(name, checkpoint)
        heads[name] = SavedHead(part.weights, part.card.task.scale.ratings)
    return heads
