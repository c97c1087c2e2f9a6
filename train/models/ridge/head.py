"""The layers of a ridge head, which follow the standardized features."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from foveal.train.models.base import Features
from foveal.train.models.timm_model import Standardize


def head_layers(width: int, outputs: int, scores: int = 1) -> nn.Sequential:
    """The first layer predicts the mean rating, and the second spreads that into votes.

    A built-in model that combines several heads has one of its `scores` for each.
    """
    return nn.Sequential(nn.Linear(width, scores), nn.Linear(scores, outputs))


def layers_for(weights: Mapping[str, Tensor]) -> nn.Sequential:
    """Layers of the shapes that a checkpoint's weights have."""
    scores, width = weights["head.0.weight"].shape
    with torch.random.fork_rng(devices=[]):  # Leave the calling program's random state alone.
        return head_layers(width, len(weights["head.1.weight"]), scores)


class SavedHead(nn.Module):
    """A checkpoint's head without its backbone, for features that another model has computed."""

    ratings: Tensor

    def __init__(self, weights: Mapping[str, Tensor], ratings: Sequence[float]) -> None:
        super().__init__()
        self.whiten, self.head = Standardize(len(weights["whiten.mean"])), layers_for(weights)
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.register_buffer("ratings", torch.tensor(ratings).float())

    def forward(self, features: Features) -> Tensor:
        """The (N,) mean ratings."""
        ((values,),) = features
        return self.head(self.whiten(values)).softmax(dim=1) @ self.ratings
