"""Scores photos that are in no store: `Scorer` and `foveal score`."""

PRECISIONS = ("auto", "fp32")
