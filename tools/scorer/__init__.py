"""`Scorer`, the Python API for scoring photos that are in no store."""

PRECISIONS = ("auto", "fp32")
