"""The result of scoring one photo."""

from dataclasses import dataclass, field
from typing import Any

# The fields of `Score` that are whole numbers, and those that are text.
SIZES = ("width", "height")
LETTERS = ("fingerprint", "model_id")
TEXTS = ("path", "key", "error", "model", "group", "image_column", *LETTERS)


@dataclass(frozen=True)
class Score:
    """The result for one photo.

    Attributes:
        path: The photo's file, or None for an image in memory.
        score: The mean of the predicted votes. For a good/bad model, the probability of good.
        spread: The standard deviation of the predicted votes, or None for a good/bad model.
        percentile: The share of the run's validation photos that score lower, from 0 to 100.
            None if the run had none. A built-in model uses the photos that it was fitted on.
        distribution: The probability of each rating from the lowest up, or of bad and good.
        error: Why the photo could not be read. The figures are then None.
        beauty: From 1 to 7, if a built-in model with that head scored.
        quality: From 0 to 100, if a built-in model with that head scored.
        model: The name of the built-in model that scored, or None for a run.
        key: The sample's key in a tar or a table, or the one that the caller gave.
        group: A name that copies, raw-and-JPEG pairs and bursts share, in `foveal score`.
        width: Of the original in pixels, once it is upright.
        height: Likewise.
        fingerprint: Letters that change with the picture in the file, and not with its name or
            rating. None for an image that was already decoded.
        model_id: Letters that change with the model's weights, settings and code.
        image_column: The Parquet column that was scored, if `--image-column` named it.
        signature: The perceptual hash and the thumbnail that find copies, if they were asked for.
        features: What the model's head read, as a 1D float32 array, if it was asked for.
    """

    path: str | None
    score: float | None = None
    spread: float | None = None
    percentile: float | None = None
    distribution: tuple[float, ...] | None = None
    error: str | None = None
    beauty: float | None = None
    quality: float | None = None
    model: str | None = None
    key: str | None = None
    group: str | None = None
    signature: bytes | None = field(default=None, repr=False)
    width: int | None = None
    height: int | None = None
    fingerprint: str | None = None
    model_id: str | None = None
    image_column: str | None = None
    features: Any = field(default=None, repr=False, compare=False)

    @property
    def group_number(self) -> str | None:
        """The end of the group's name, which is enough to show."""
        return self.group and self.group.rpartition("-")[2]
