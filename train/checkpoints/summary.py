"""Reads and writes run.json: a run's card and progress, without its weights."""

import json
from dataclasses import asdict
from pathlib import Path

from foveal.runtime.errors import FovealError, check_format
from foveal.runtime.files import inside, write_if_changed
from foveal.runtime.run_files import SUMMARY
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.checkpoint import FORMAT_VERSION
from foveal.train.checkpoints.state import TrainState


def write_summary(folder: Path, card: Card, state: TrainState) -> None:
    summary = {"format": FORMAT_VERSION, "card": asdict(card), "progress": asdict(state)}
    write_if_changed(inside(folder, SUMMARY), json.dumps(summary, indent=2).encode())


def read_summary(folder: Path) -> tuple[Card, TrainState]:
    try:
        summary = json.loads(inside(folder, SUMMARY).read_bytes())
        check_format(folder, summary["format"], FORMAT_VERSION)
        card = Card.from_dict(summary["card"], summary["format"])
        return card, TrainState.from_dict(summary["progress"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FovealError(
            f"{folder} holds a {SUMMARY} that is not Foveal's. Give --out a new or empty folder."
        ) from None
