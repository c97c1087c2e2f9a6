"""The model and the loss that tune `fast`'s network. The trainer takes them as it does a user's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from foveal.train.models.base import Phase
from foveal.train.models.mobilenet import Mobilenet, Trunk


class TunedTrunk(nn.Module):
    """Learns changes in proportion to each filter's size, which batch norms spread very widely."""

    def __init__(self) -> None:
        super().__init__()
        self.start = Trunk()
        self.changes = nn.ParameterList(map(torch.zeros_like, self.start.parameters()))

    def tuned(self) -> dict[str, Tensor]:
        """The weights of a plain `Trunk`."""
        weights = {}
        for (name, start), change in zip(self.start.named_parameters(), self.changes, strict=True):
            size = start.square().mean((1, 2, 3), keepdim=True).sqrt() if start.ndim == 4 else 1
            weights[name] = start + size * change
        return weights

    def forward(self, images: Tensor) -> Tensor:
        return torch.func.functional_call(self.start, self.tuned(), images)


class Student(Mobilenet):
    """Trains a linear head, and all but the network's first stage."""

    options = ("views",)

    def create_trunk(self, **options: Any) -> TunedTrunk:
        return TunedTrunk()

    def reset_head(self, outputs: int) -> None:
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(sum(self.widths), outputs))

    def phases(self) -> list[Phase]:
        late = self.trunk.changes[len(list(self.trunk.start.stages[0].parameters())) :]
        return [Phase("fine-tune", 6, "adamw", 2e-3, 0.05, [late], anneals=True)]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict(weights)

    load_for_new_scale = load_weights


class StudentHead(Student):
    """Trains the head alone. It is a run of its own, or each augmentation would cost a pass."""

    def phases(self) -> list[Phase]:
        return [Phase("head", 6, "adamw", 3e-3, 0.05, anneals=True)]

    def init_output_layer(self, distribution: Tensor) -> None:
        super().init_output_layer(torch.ones_like(distribution))  # Every logit has a mean of 0.

    def calibrate(self, batches: Iterable[Sequence[Tensor]]) -> None:
        self.whiten.fit(torch.cat([features for (features,) in batches]))
        self.whiten.std *= len(self.whiten.std) ** 0.5  # So that one learning rate suits all.


def match_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """The squared error of the logits, relative to the first."""
    gaps = logits - targets.log()
    return (gaps - gaps[:, :1]).square().sum(dim=1)
