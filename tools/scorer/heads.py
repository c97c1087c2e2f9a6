"""The heads of a built-in model, each of which gives a score of its own."""

import torch
from torch import Tensor, nn

from foveal.train.builtin import heads_of
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.models.base import Features
from foveal.train.models.timm_model import Standardize


class Head(nn.Module):
    """A `siglip` checkpoint's head, for features that another model has computed."""

    ratings: Tensor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        weights = checkpoint.weights
        shapes = (weights[f"head.{layer}.weight"].shape for layer in range(2))
        self.whiten = Standardize(len(weights["whiten.mean"]))
        self.head = nn.Sequential(*(nn.Linear(n, m, device="meta") for m, n in shapes))
        self.load_state_dict({name: weights[name] for name in self.state_dict()}, assign=True)
        self.register_buffer("ratings", torch.tensor(checkpoint.card.task.scale.ratings).float())

    def forward(self, features: Features) -> Tensor:
        """The (N,) mean ratings."""
        ((values,),) = features
        return self.head(self.whiten(values)).softmax(dim=1) @ self.ratings


def load_heads(checkpoint: Checkpoint) -> nn.ModuleDict:
    """A built-in model's heads by name. A run has none."""
    names = heads_of(checkpoint.builtin)
    return nn.ModuleDict({name: Head(checkpoint.parts.get(name, checkpoint)) for name in names})
