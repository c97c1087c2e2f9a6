"""The multi-column CNNs: a trunk for each column, and a nine-layer low/high classifier."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from foveal.runtime.weights import Origin
from foveal.train.models.base import CROPS, Columns, Model, Phase
from foveal.train.models.vgg_alexnet import Trunk, check_input_size, he_init, standardize_each
from foveal.train.settings import Settings

WHOLE = ("resized", "padded", "center")
SALIENCY = ("spectral", "finegrained")
HIDDEN_WIDTHS = (1024, 1024, 512, 512, 256, 256, 128, 64)
MIN_INPUT_SIZE = 64


class SingleColumn(Model):
    """One column, on the whole photo: resized, padded or centre-cropped."""

    columns: Columns = (WHOLE,)
    default_backbone = "vgg19"
    options = ("backbone",)
    is_classifier = True
    can_replay = True

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__(settings, outputs)
        check_input_size(settings, MIN_INPUT_SIZE)
        self.trunks = [Trunk(self.backbone) for _ in self.columns]
        # This registers them as submodules. The plain list keeps their type for mypy.
        self.column_trunks = nn.ModuleList(self.trunks)
        widths = sum(trunk.widths[-1] for trunk in self.trunks), *HIDDEN_WIDTHS
        hidden = (
            part
            for pair in pairwise(widths)
            # Two parts for each layer, since checkpoints name the linear ones by their places.
            for part in (nn.Linear(*pair), nn.Sequential(nn.ReLU(), nn.Dropout(0)))
        )
        self.head = nn.Sequential(*hidden, nn.Linear(widths[-1], outputs)).apply(he_init)

    def load_pretrained(self) -> list[Origin]:
        return [origin for trunk in self.trunks for origin in trunk.load_pretrained()]

    def warm_start(self, parents: Sequence[Model]) -> None:
        """Copy the last parent's trunks, and the single-column model's for the new column."""
        single, latest = parents[0], parents[-1]
        assert isinstance(single, SingleColumn) and isinstance(latest, SingleColumn)
        for trunk, trained in zip(self.trunks, latest.trunks + single.trunks, strict=True):
            trunk.load_state_dict(trained.state_dict())

    @property
    def is_from_scratch(self) -> bool:
        return not self.trunks[0].is_vgg and not self.parents

    def init_output_layer(self, distribution: Tensor) -> None:
        # Behind a zeroed output layer, an untrained trunk gets too little gradient to ever start.
        if not self.is_from_scratch:
            super().init_output_layer(distribution)

    def phases(self) -> list[Phase]:
        if self.is_from_scratch:
            return [Phase("all", 20, "adamw", lr=2e-5, weight_decay=0, unfrozen=self.trunks)]
        last_blocks = [block for trunk in self.trunks for block in trunk.blocks[3:]]
        return [
            Phase("head", 20, "adamw", lr=1e-3, weight_decay=0),
            Phase("fine-tune", 5, "adamw", lr=1e-5, weight_decay=0, unfrozen=last_blocks),
        ]

    def encode(self, column: int, images: Tensor) -> Tensor:
        return standardize_each(self.trunks[column](images)[-1].float().mean(dim=(2, 3)))


class DoubleColumn(SingleColumn):
    """Adds a column for random crops."""

    columns = (WHOLE, CROPS)
    parents = ("single-column",)


class TripleColumn(SingleColumn):
    """Adds a column for saliency maps."""

    columns = (WHOLE, CROPS, SALIENCY)
    parents = ("single-column", "double-column")
