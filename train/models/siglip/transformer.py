"""SigLIP's image tower, under timm's names. timm takes seconds to import, and cannot merge."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.train.models.ridge.features import DEPTHS
from foveal.train.models.siglip.merging import KEPT, cluster, merge

PATCH, HEAD_WIDTH, EPSILON = 16, 64, 1e-6


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Random first weights would take a second, and are replaced anyway."""


class Transformer(nn.Module):
    """(N, 3, S, S) normalized images -> the mean token at each of `DEPTHS`, then the embedding."""

    merges = False

    def __init__(self, side: int, width: int = 768) -> None:
        super().__init__()
        self.pos_embed = nn.Parameter(torch.empty(1, (side // PATCH) ** 2, width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, PATCH, PATCH)})
        self.blocks = nn.ModuleList(Block(width) for _ in range(DEPTHS[-1]))
        self.norm, self.attn_pool = nn.LayerNorm(width, EPSILON), AttentionPool(width)

    def forward(self, images: Tensor) -> Tensor:
        if self.merges and len(images) > 1:
            return torch.cat([self(image[None]) for image in images])
        tokens = self.patch_embed["proj"](images).flatten(2).transpose(1, 2) + self.pos_embed
        patches, sizes, means = tokens.shape[1], None, []
        for depth, block in enumerate(self.blocks, 1):
            count = round(KEPT[depth] * patches) if self.merges and depth in KEPT else None
            tokens, sizes = block(tokens, sizes, count)
            if depth in DEPTHS:
                normed = functional.layer_norm(tokens.float(), tokens.shape[2:])
                weighted = normed if sizes is None else normed * (sizes / sizes.mean())[:, None]
                means.append(weighted.mean(1))
        return torch.cat([*means, self.attn_pool(self.norm(tokens), sizes).float()], dim=1)


class Block(nn.Module):
    """Attention, then merging down to any `count` of tokens, then a perceptron."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, EPSILON)
        self.attn = nn.ModuleDict({"qkv": Linear(width, 3 * width), "proj": Linear(width, width)})
        self.norm2, self.mlp = nn.LayerNorm(width, EPSILON), _perceptron(width)

    def forward(
        self, tokens: Tensor, sizes: Tensor | None, count: int | None
    ) -> tuple[Tensor, Tensor | None]:
        queries, keys, values = _heads(self.attn["qkv"](self.norm1(tokens))).chunk(3, dim=1)
        tokens = tokens + self.attn["proj"](_attend(queries, keys, values, sizes))
        if count:
            sizes = torch.ones(tokens.shape[1]) if sizes is None else sizes
            received = (_attention(queries[0], keys[0], sizes).mean(0) * sizes[:, None]).sum(0)
            merged, sizes = merge(tokens[0], sizes, cluster(self.norm2(tokens[0]), received, count))
            tokens = merged[None]
        return tokens + self.mlp(self.norm2(tokens)), sizes


class AttentionPool(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.latent = nn.Parameter(torch.empty(1, 1, width))
        self.q, self.kv, self.proj = (Linear(width, n * width) for n in (1, 2, 1))
        self.norm, self.mlp = nn.LayerNorm(width, EPSILON), _perceptron(width)

    def forward(self, tokens: Tensor, sizes: Tensor | None) -> Tensor:
        queries = _heads(self.q(self.latent.expand(tokens.shape[0], -1, -1)))
        keys, values = _heads(self.kv(tokens)).chunk(2, dim=1)
        pooled = self.proj(_attend(queries, keys, values, sizes))
        return (pooled + self.mlp(self.norm(pooled)))[:, 0]


def _perceptron(width: int) -> nn.Module:
    first, second = Linear(width, 4 * width), Linear(4 * width, width)
    return nn.Sequential(OrderedDict(fc1=first, act=nn.GELU("tanh"), fc2=second))


def _heads(tokens: Tensor) -> Tensor:
    """(N, T, width) -> (N, heads, T, HEAD_WIDTH)."""
    return tokens.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, sizes: Tensor | None) -> Tensor:
    """`sizes` is the number of patches that each token stands for, once any have merged."""
    if sizes is None:
        attended = functional.scaled_dot_product_attention(queries, keys, values)
    else:  # With few tokens, the fused kernel's rounding depends on the number of threads.
        attended = _attention(queries, keys, sizes) @ values
    return attended.transpose(1, 2).flatten(2)


def _attention(queries: Tensor, keys: Tensor, sizes: Tensor) -> Tensor:
    return (queries @ keys.mT).mul_(HEAD_WIDTH**-0.5).add_(sizes.log()).softmax(-1)
