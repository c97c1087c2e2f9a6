"""The built-in models, which ship as checkpoints beside the terms of their data."""

from pathlib import Path

FOLDER = Path(__file__).parent
COMBINED, FAST = "builtin", "fast"
PARTS = ("beauty", "quality")
DESCRIPTIONS = {
    COMBINED: "beauty and quality combined, from 1 to 10",
    "beauty": "fitted on model-labelled ratings, from 1 to 7",
    "quality": "fitted on LIVE In the Wild, from 0 to 100",
    FAST: "a small network that imitates the default, from 1 to 10",
}
NAMES = tuple(DESCRIPTIONS)
# The digests of Foveal 0.2.0's models. A run that started from one keeps its terms.
EARLIER = {
    "3a96d0b9ebd105ae": COMBINED,
    "2438a248c9657941": "beauty",
    "59bead5cf1bfe53e": "quality",
}


def heads_of(name: str | None) -> tuple[str, ...]:
    """The heads that the built-in model of this name holds. A run, whose name is None, has none."""
    return tuple(part for part in PARTS if name in (part, COMBINED, FAST))


def part_files(name: str) -> dict[str, str]:
    """For a model that combines the heads, the stem of each one's file."""
    prefix = f"{FAST}-" if name == FAST else ""
    return {part: prefix + part for part in PARTS if name not in PARTS}


def terms_of(name: str | None, *, earlier: bool = False) -> dict[str, str]:
    """The terms of a built-in model's data, by the head that they came with.

    Each of today's heads has seen the other's pictures, so it carries both texts. `fast` also
    carries those of its network.
    """
    files = {part: FOLDER / f"{part}-terms.txt" for part in (*PARTS, FAST)}
    if earlier:
        files["beauty"] = FOLDER / "earlier-beauty-terms.txt"
    parts = PARTS if name and not earlier else heads_of(name)
    network = (FAST,) if name == FAST else ()
    return {part: files[part].read_text("utf-8") for part in parts + network}
