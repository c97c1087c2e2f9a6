"""What joins the pipeline and the trainer: score, preview, export, demo, reproduce and bench."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foveal.tools.score_files.row import Score
    from foveal.tools.scorer.scorer import Scorer

__all__ = ["Score", "Scorer"]


def __getattr__(name: str) -> object:
    # On first use, so that `foveal --help` imports no torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from foveal.tools.scorer import scorer

    return getattr(scorer, name)
