"""The rows of the two papers' tables, and the figures that they publish."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foveal.shards.status import Status

NAMES = {"ffven": "FF-VEN", "multicolumn": "Multi-column"}
FFVEN_METRICS = ("accuracy", "lcc", "srcc", "mae", "rmse", "emd")
# Each data set's number of labels, and of photos that the FF-VEN paper found.
SIZES = {"ava": (255_530, 255_073), "photonet": (20_278, 16_663)}
NEARLY_ALL = 0.95

Published = dict[str, float]


@dataclass(frozen=True)
class Row:
    """A row of a paper's table."""

    title: str
    model: dict[str, Any] | None = None  # Its settings. None for others' work, which we only quote.
    published: dict[str, Published] = field(default_factory=dict)  # By data set.
    part: int | None = None  # Which third of the scale it is measured on.


class Table(NamedTuple):
    """A table whose rows are measured."""

    number: str
    title: str
    rows: list[Row]
    metrics: tuple[str, ...] = FFVEN_METRICS


def papers_dataset(status: Status) -> str | None:
    """The papers' name for the store's data set, if the store holds nearly all of one of theirs."""
    rows, photos = SIZES.get(status.dataset, (0, 0))
    is_whole = NEARLY_ALL * rows <= status.read <= rows and status.stored >= NEARLY_ALL * photos
    return status.dataset if is_whole else None


def _figures(*values: float) -> Published:
    return dict(zip(FFVEN_METRICS, values, strict=False))


def _on_ava(*values: float) -> dict[str, Published]:
    return {"ava": _figures(*values)}


def _ablation(title: str, *values: float) -> Row:
    """A row for the model whose name in Foveal is the paper's, in lower case."""
    return Row(title, {"model": title.lower()}, _on_ava(*values))


FFVEN = {"model": "ffven"}
FFVEN_ON_AVA = _on_ava(0.8364, 0.773, 0.755, 0.4011, 0.5109, 0.044)
FFVEN_ON_PHOTONET = {"photonet": _figures(0.781, 0.6381, 0.6175, 0.4278, 0.5285, 0.062)}

HEADLINE = [
    Row("FF-VEN", FFVEN, FFVEN_ON_AVA | FFVEN_ON_PHOTONET),
    Row("SPP-Net", None, _on_ava(0.7441, 0.5869, 0.6007, 0.4611, 0.5878, 0.0539)),
    Row("AA-Net", None, _on_ava(0.77)),
    Row("InceptionNet", None, _on_ava(0.7943, 0.6865, 0.6756, 0.4154, 0.5359, 0.0466)),
    Row("NIMA", None, {"ava": _figures(0.8151, 0.636, 0.612) | {"emd": 0.050}}),
    Row("GPF-CNN", None, _on_ava(0.8181, 0.7042, 0.6900, 0.4072, 0.5246, 0.045)),
    Row("ReLIC++", None, _on_ava(0.8235, 0.760, 0.748)),
    Row("GIST-SVM", None, {"photonet": _figures(0.599)}),
    Row("FV-SIFT-SVM", None, {"photonet": _figures(0.608)}),
    Row("MRTLCNN", None, {"photonet": _figures(0.652)}),
    Row("GLFN", None, {"photonet": _figures(0.756, 0.5464, 0.5217, 0.4242, 0.5211, 0.070)}),
]
ABLATIONS = [
    _ablation("VGG16", 0.7441, 0.5869, 0.6007, 0.4611, 0.5878, 0.0539),
    _ablation("Random-VGG16", 0.7854, 0.6382, 0.6274, 0.4410, 0.5660, 0.0510),
    _ablation("Saliency-VGG16", 0.7919, 0.6711, 0.6601, 0.4228, 0.5430, 0.0475),
    Row("GPF-VGG16", None, _on_ava(0.8070, 0.6868, 0.6762, 0.4144, 0.5347, 0.0460)),
    _ablation("VE-CNN", 0.8103, 0.7395, 0.7185, 0.4073, 0.5279, 0.0441),
    _ablation("SDFF", 0.8147, 0.7119, 0.7021, 0.4103, 0.5317, 0.0462),
]
SLICES = [
    Row("FF-VEN", FFVEN, _on_ava(0.8059, 0.7095, 0.6971, 0.5037, 0.6139, 0.059), part=0),
    Row("FF-VEN", FFVEN, _on_ava(0.8133, 0.8945, 0.8831, 0.3748, 0.4851, 0.039), part=1),
    Row("FF-VEN", FFVEN, _on_ava(0.9871, 0.6113, 0.6492, 0.5343, 0.6457, 0.061), part=2),
]
TAPS = [
    Row("Conv3-64", FFVEN | {"tap": 1}, _on_ava(0.8021, 0.692, 0.682, 0.4163, 0.5376, 0.046)),
    Row("Conv3-128", FFVEN | {"tap": 2}, _on_ava(0.8147, 0.716, 0.691, 0.4025, 0.5284, 0.045)),
    Row("Conv3-256", FFVEN, FFVEN_ON_AVA),
    Row("Conv3-512", FFVEN | {"tap": 4}, _on_ava(0.8234, 0.751, 0.737, 0.4047, 0.5201, 0.044)),
]
PARAMETERS = {
    "ffven": 14_700_000,
    "NIMA": 134_300_000,
    "GoogLeNet": 82_360_000,
    "ReLIC++": 17_510_000,
}
MOST_VOTED_ON_AVA = (566, 104, 1083, 24305, 147483, 74294, 6824, 743, 31, 97)


def column_rows(backbone: str) -> list[Row]:
    """The rows of the multi-column paper's Table 3. It has no figures for VGG16."""

    def row(trunk: str, width: str, *accuracies: float) -> Row:
        published: Published = dict(zip(("train_accuracy", "accuracy"), accuracies, strict=False))
        title = f"{'AlexNet' if trunk == 'alexnet' else trunk.upper()} {width} column"
        settings = {"model": f"{width}-column", "backbone": trunk}
        return Row(title, settings, {} if trunk == "vgg16" else {"ava": published})

    return [
        row("alexnet", "single", 0.993, 0.6164),
        row("alexnet", "double"),
        row(backbone, "single", 0.9987, 0.7137),
        row(backbone, "double", 0.8082, 0.7444),
        row(backbone, "triple", 0.92, 0.823),
    ]


EARLIER_COLUMN_WORK = [
    Row("SCNN", None, _on_ava(0.7120)),
    Row("DCNN", None, _on_ava(0.7325)),
    Row("BDN", None, _on_ava(0.7808)),
]


def measured_tables(backbone: str) -> dict[str, list[Table]]:
    """Each paper's tables that need trained models."""
    columns, accuracies = column_rows(backbone), ("accuracy", "balanced_accuracy")
    compared, with_training = [columns[-1], *EARLIER_COLUMN_WORK], ("train_accuracy", *accuracies)
    return {
        "ffven": [
            Table("4-5", "Tables 4 and 5: the model", HEADLINE),
            Table("6", "Table 6: ablations", ABLATIONS),
            Table("7", "Table 7: by mean score", SLICES),
            Table("8", "Table 8: the shallow tap", TAPS),
        ],
        "multicolumn": [
            Table("3", "Table 3: architectures", columns, with_training),
            Table("4", "Table 4: against earlier work", compared, accuracies),
        ],
    }
