"""Models and losses that take no time, as a user would write them."""

from torch import nn

from foveal.train.models.base import Model, Phase


class Toy(Model):
    """Sees the colours of a 2x2 grid, so a mirrored photo has other features."""

    columns = (("resized",),)

    def __init__(self, settings, outputs):
        super().__init__(settings, outputs)
        self.trunk = nn.Linear(12, 12)
        self.head = nn.Sequential(nn.Dropout(0), nn.Linear(12, outputs))

    def phases(self):
        return [Phase("all", 2, "adamw", lr=0.02, weight_decay=0, unfrozen=[self.trunk])]

    def encode(self, column, images):
        pixels = images[:, ::8, ::8].permute(0, 3, 1, 2) / 64 - 1
        return self.trunk(nn.functional.adaptive_avg_pool2d(pixels, 2).flatten(1))


class Frozen(Toy):
    def phases(self):
        return [Phase("head", 2, "adamw", lr=0.05, weight_decay=0, anneals=True)]


class TwoPhases(Frozen):
    def phases(self):
        fine_tuning = Phase("fine-tune", 1, "adamw", 0.01, 0, [self.trunk], anneals=True)
        return [*super().phases(), fine_tuning]


def absolute(logits, targets):
    return (logits.softmax(dim=1) - targets).abs().mean()


def for_each_rating(logits, targets):
    return (logits.softmax(dim=1) - targets).abs()


def without_gradient(logits, targets):
    return (logits.argmax(dim=1) - targets.argmax(dim=1)).abs().float()
