"""The table of losses. It uses only tensors' methods, so that --help can list it without torch.

A loss takes a batch's (N, outputs) logits and target probabilities, and gives each photo's loss.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from foveal.runtime import plugins

if TYPE_CHECKING:
    from torch import Tensor

Loss = Callable[["Tensor", "Tensor"], "Tensor"]

# Keeps the root's gradient finite where the two distributions are equal.
EPSILON = 1e-12
# As a share of the scale. Predictions this far apart give odds of e to 1 on their order.
RANK_TEMPERATURE = 0.05
# Pairs alone fix no level. This pull on the strengths keeps a typical photo's at 0.
CENTRING = 0.01


def mean_rating(probabilities: Tensor) -> Tensor:
    """(N, ratings) -> (N,), from 0 at the lowest rating to 1 at the highest."""
    return 1 - probabilities.cumsum(dim=1)[:, :-1].mean(dim=1)


def emd(logits: Tensor, targets: Tensor) -> Tensor:
    """The earth mover's distance with r=2."""
    gaps = (logits.float().softmax(dim=1) - targets).cumsum(dim=1)
    return (gaps.square().mean(dim=1) + EPSILON).sqrt()


def squared_error(logits: Tensor, targets: Tensor) -> Tensor:
    """The squared error of the mean rating."""
    return (mean_rating(logits.float().softmax(dim=1)) - mean_rating(targets)).square()


def rank(logits: Tensor, targets: Tensor) -> Tensor:
    """A logistic loss on the order of each pair in the batch, plus EMD to hold the scale."""
    predicted, actual = mean_rating(logits.float().softmax(dim=1)), mean_rating(targets)
    order = (actual[:, None] - actual).round(decimals=5).sign()
    is_photo = targets.sum(dim=1) > 0  # A CUDA graph pads a short batch with zeros.
    pairs = order.abs() * is_photo  # Equal ratings have no order.
    errors = order * (predicted - predicted[:, None]) / RANK_TEMPERATURE
    costs = RANK_TEMPERATURE * errors.logaddexp(errors.new_zeros(()))
    return emd(logits, targets) + (pairs * costs).sum(dim=1) / pairs.sum(dim=1).clamp(min=1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return -(targets * logits.float().log_softmax(dim=1)).sum(dim=1)


# These never read a tensor's values in Python, so a CUDA graph can hold them.
LOSSES: dict[str, Loss] = {
    "emd": emd,
    "mse": squared_error,
    "rank": rank,
    "cross-entropy": cross_entropy,
}


def default_loss(*, is_classifier: bool) -> str:
    return "cross-entropy" if is_classifier else "emd"


def get_loss(name: str) -> Loss:
    """The loss with this name. A user's own may give one value for the whole batch."""
    if name in LOSSES:
        return LOSSES[name]
    own: Loss = plugins.find("loss", name, None, LOSSES)
    return lambda logits, targets: own(logits, targets).expand(len(targets))


def with_pairs(loss: Loss, *, is_classifier: bool, has_scores: bool) -> Loss:
    """The Bradley-Terry loss on pairs, and `loss` on scores, for a batch from `sampler.in_twos`.

    The targets' last column is each photo's share of its pair's votes.
    """

    def mixed(logits: Tensor, targets: Tensor) -> Tensor:
        logits, votes, shares = logits.float(), targets[:, :-1], targets[:, -1]
        if is_classifier:
            strengths, weight = logits[:, 1] - logits[:, 0], 1.0
        else:  # As in `rank`.
            strengths = mean_rating(logits.softmax(dim=1)) / RANK_TEMPERATURE
            weight = RANK_TEMPERATURE
        # Each of the two photos bears the whole pair's loss.
        won = strengths.view(-1, 2).log_softmax(dim=1) * shares.view(-1, 2)
        on_pairs = -weight * won.sum(dim=1, keepdim=True).expand(-1, 2).flatten()
        if not has_scores:
            return on_pairs + CENTRING * strengths.square()
        return on_pairs + loss(logits, votes) * votes.sum(dim=1)

    return mixed


def balanced(loss: Loss, class_shares: Tensor) -> Loss:
    """`loss`, with the same total weight for each class, however rare it is."""
    weights = 1 / (len(class_shares) * class_shares)
    return lambda logits, targets: loss(logits, targets) * (targets * weights).sum(dim=1)
