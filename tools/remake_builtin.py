"""Remakes the built-in models from OASIS and LIVE. `make builtin` runs it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.commands import PATH, Commands
from foveal.runtime.devices import CPU
from foveal.shards.labels import Floats
from foveal.shards.recipe import digest
from foveal.shards.store import Store
from foveal.train.builtin import COMBINED, FOLDER
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.data.feature_cache import with_shared_features
from foveal.train.data.loader import Loader
from foveal.train.data.run_data import RunData
from foveal.train.data.task import AVA_SCALE, Task
from foveal.train.models.ridge.fit import mean_level
from foveal.train.runs.launch import train
from foveal.train.settings import Settings

SHARES = {"beauty": 2, "quality": 1}
# The combined votes are a bell curve around MIDDLE + GAIN * the weighted sum of standard scores.
MIDDLE, GAIN, SPREAD = 5.5, 0.5, 1.0


@click.group(cls=Commands, invoke_without_command=True, subcommand_metavar="")
@click.option("--oasis", type=PATH, required=True, help="OASIS, in Photo.net's layout.")
@click.option("--live", type=PATH, required=True, help="LIVE's photos, and a table of scores.")
@click.option("--work", type=PATH, default="out/builtin", help="The folder for stores and runs.")
@click.option("--out", type=PATH, default=FOLDER, help="The folder for the checkpoints.")
def main(oasis: Path, live: Path, work: Path, out: Path) -> None:
    """Remake the built-in models."""
    sources = {"beauty": DatasetSpec("photonet", oasis), "quality": DatasetSpec("folder", live)}
    stores = {
        name: build_shards(
            source, work / "shards" / name, views=["resized"], compute=Compute("cpu")
        )
        for name, source in sources.items()
    }
    out.mkdir(parents=True, exist_ok=True)
    remake(stores, work / "runs", out)


def remake(stores: Mapping[str, Store], runs: Path, out: Path) -> None:
    """Fit a head on each of `stores`, and write the heads and their combination into `out`."""
    parts = {name: _fit(store, runs / name) for name, store in stores.items()}
    combined = _combine(parts, stores)
    for name, checkpoint in (parts | {COMBINED: combined}).items():
        checkpoint.save(out / f"{name}.pt")


def _fit(store: Store, run: Path) -> Checkpoint:
    settings = Settings(model="siglip", protocol="all", fine_tune=False)
    train(store, settings, run, device="cpu", overwrite=True)
    return Checkpoint.load(run)


def _combine(parts: Mapping[str, Checkpoint], stores: Mapping[str, Store]) -> Checkpoint:
    """One model whose first layer has a row for each part, and whose second spreads their sum."""
    weights = parts["beauty"].weights | {
        name: torch.stack([part.weights[name] for part in parts.values()]).mean(0)
        for name in ("whiten.mean", "whiten.std")
    }
    rows, biases = zip(
        *(_row(part, stores[name], SHARES[name], weights) for name, part in parts.items()),
        strict=True,
    )
    levels = torch.tensor(AVA_SCALE.ratings) - MIDDLE
    weights |= {
        "head.0.weight": torch.cat(rows),
        "head.0.bias": torch.cat(biases),
        "head.1.weight": (GAIN * levels / SPREAD**2)[:, None].repeat(1, len(parts)),
        "head.1.bias": -0.5 * (levels / SPREAD) ** 2,
    }
    cards = [part.card for part in parts.values()]
    task = Task(AVA_SCALE, is_classifier=False, label_rule="mean", threshold=MIDDLE)
    card = replace(
        cards[0],
        settings=task.resolve(cards[0].settings),
        task=task,
        photos={split: sum(card.photos[split] for card in cards) for split in cards[0].photos},
        data_digest=digest([card.data_digest for card in cards]),
    )
    combined = Checkpoint(card, weights, trained_on={}, cleared=[], validation_scores=[])
    votes = np.concatenate([_predict(combined, store) for store in stores.values()])
    card = replace(card, mean_target=votes.mean(0).tolist())
    return replace(combined, card=card, validation_scores=task.scores(votes).tolist())


def _row(
    part: Checkpoint, store: Store, share: float, whitening: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The weights and bias that give `share` times a part's standard score, after `whitening`."""
    ratings = mean_level(part.card.task.targets(store.reader([]).labels))
    own = part.weights
    slopes = own["head.0.weight"] / own["whiten.std"]
    bias = own["head.0.bias"] + slopes @ (whitening["whiten.mean"] - own["whiten.mean"])
    gain = share / float(ratings.std())
    return gain * slopes * whitening["whiten.std"], gain * (bias - float(ratings.mean()))


def _predict(checkpoint: Checkpoint, store: Store) -> Floats:
    data = RunData.of(store, checkpoint.card.views, checkpoint.card.settings)
    rows = np.arange(len(data.labels))
    loader = Loader(checkpoint.model(CPU), data.reader, CPU)
    return with_shared_features(loader, store, rows).predict(rows)


if __name__ == "__main__":
    main()
