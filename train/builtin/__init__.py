"""The built-in models: heads on SigLIP that ship as checkpoints, each beside its data's terms."""

from pathlib import Path

FOLDER = Path(__file__).parent
COMBINED = "builtin"
PARTS = ("beauty", "quality")
DESCRIPTIONS = {
    COMBINED: "beauty and quality combined, from 1 to 10; its beauty head is for research only",
    "beauty": "fitted on OASIS, from 1 to 7; for research only",
    "quality": "fitted on LIVE In the Wild, from 0 to 100",
}
NAMES = tuple(DESCRIPTIONS)


def heads_of(name: str | None) -> tuple[str, ...]:
    """The heads that the built-in model of this name holds. A run, whose name is None, has none."""
    return tuple(part for part in PARTS if name in (part, COMBINED))


def terms_of(name: str) -> str:
    """The terms of the data that a built-in model was fitted on."""
    return "\n".join((FOLDER / f"{head}-terms.txt").read_text("utf-8") for head in heads_of(name))
