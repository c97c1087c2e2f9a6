"""Merges one photo's similar tokens, which nearly halves a transformer's arithmetic.

As in ToMe (Bolya et al., 2023), a merged token counts in attention as often as its members would.
Unlike there, tokens are clustered by Ward's method and weighted by the attention that they get,
which halves the shift in scores. Rounding can change which tokens merge, so this suits only
arithmetic that is the same in any batch.
"""

import numpy as np
import torch
from torch import Tensor

# The share of tokens that is left after each of these blocks' attention. Merging any earlier
# loses the fine detail that shows a photo's quality.
KEPT = {4: 0.65, 6: 0.41, 8: 0.29, 10: 0.22}


def merge(tokens: Tensor, sizes: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's mean of (T, width) tokens, and the number of patches that it stands for."""
    totals = groups.bincount(sizes)
    sums = tokens.new_zeros(len(totals), tokens.shape[1])
    return sums.index_add_(0, groups, tokens * sizes[:, None]) / totals[:, None], totals


def cluster(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Number each point's group, after joining pairs by Ward's method until `count` are left."""
    points = points.double()  # In fp32, the products would depend on the number of threads.
    products, masses = (points @ points.T).float().numpy(), weights.clamp(min=1e-6).numpy()
    squares = products.diagonal()
    costs = (squares[:, None] + squares - 2 * products) / (1 / masses[:, None] + 1 / masses)
    np.fill_diagonal(costs, np.inf)
    groups = np.arange(len(points))
    for _ in range(len(points) - count):
        kept, gone = divmod(int(costs.argmin()), len(points))
        # The update of Lance and Williams.
        joined = (masses[kept] + masses) * costs[kept] + (masses[gone] + masses) * costs[gone]
        joined = (joined - masses * costs[kept, gone]) / (masses[kept] + masses[gone] + masses)
        costs[kept] = costs[:, kept] = joined
        costs[gone] = costs[:, gone] = np.inf
        masses[kept] += masses[gone]
        groups[groups == gone] = kept
    return torch.from_numpy(np.unique(groups, return_inverse=True)[1])
