"""Fits the built-in heads on one store of pictures, and combines them."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from foveal.runtime.terminal import show
from foveal.shards.labels import AVA_SCALE, Floats, Labels, Scale
from foveal.shards.recipe import digest
from foveal.shards.store import Store
from foveal.tools.remake_builtin.labels import Pictures
from foveal.tools.remake_builtin.pictures import Rated, Synthetic
from foveal.tools.remake_builtin.store import build, features_of, relabelled, rows_of
from foveal.train.builtin import COMBINED
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.data.task import Task
from foveal.train.metrics import TITLES, srcc
from foveal.train.models.ridge.head import SavedHead
from foveal.train.models.siglip import Siglip
from foveal.train.runs.launch import train
from foveal.train.settings import Settings

SETTINGS = Settings(model="siglip", protocol="all", fine_tune=False)
SCALES = {
    "beauty": Scale("score", tuple(map(float, range(1, 8)))),
    "quality": Scale("score", tuple(map(float, range(0, 101, 10)))),
}
SHARES = {"beauty": 6 / 7, "quality": 1 / 7}
# The combined votes are a bell curve around MIDDLE + GAIN * the weighted mean of standard scores.
MIDDLE, GAIN, SPREAD = 5.5, 1.5, 1.0


def fit_heads(
    rated: Sequence[Rated], synthetic: Sequence[Synthetic], data: Path, work: Path
) -> dict[str, Checkpoint]:
    """The heads and their combination by name, fitted on the pictures in `data`."""
    ids = [picture.photo for picture in rated] + [picture.photo for picture in synthetic]
    store, model = build(ids, data, work), Siglip(Siglip.resolve(SETTINGS), outputs=2)
    model.load_pretrained()
    pictures = Pictures(rated, synthetic, features_of(model, store, ids), model.widths)
    with (data / "live/labels.csv").open(encoding="utf-8-sig", newline="") as file:
        live = {f"live/{row['photo']}": float(row["score"]) for row in csv.DictReader(file)}

    # Beauty is validated on whole publishers, since a random split rewards knowing the source.
    publishers = [picture.publisher for picture in rated]
    copies = dict(zip(store.labels().ids, store.labels().split_keys, strict=True))
    heads: dict[str, tuple[Floats, list[str], Floats]] = {
        "beauty": (pictures.beauty(), publishers, pictures.ratings),
        "quality": (
            pictures.quality(live),
            [copies[p.photo] for p in rated],
            pictures.measured(live),
        ),
    }
    parts = {}
    for name, (labels, groups, ratings) in heads.items():
        groups = groups + [groups[row] for row in pictures.originals]
        scores = np.interp(labels, (0, 100), (SCALES[name].ratings[0], SCALES[name].ratings[-1]))
        votes = np.zeros((len(ids), len(SCALES[name].ratings)))
        table = Labels(ids, ["train"] * len(ids), scores, votes, groups)
        parts[name] = _fit(store, table, SCALES[name], ratings, work / name)
    return parts | {COMBINED: combine(parts, pictures.features[: len(rated)])}


def _fit(store: Store, labels: Labels, scale: Scale, ratings: Floats, run: Path) -> Checkpoint:
    """Train a head. Its figures, percentiles and known photos come from real pictures alone.

    `ratings` are the uncorrected ones, for the first rows of `labels`.
    """
    with relabelled(store, labels, scale) as ours:
        train(ours, SETTINGS, run, device="cpu", overwrite=True)
    head, reader = Checkpoint.load(run), store.reader([])

    order = rows_of(reader.labels.ids, labels)
    held_out = np.full(len(labels), np.nan)
    held_out[order[~np.isnan(labels.scores[order])]] = head.validation_scores
    is_rated = ~np.isnan(ratings)
    held_out = held_out[: len(ratings)][is_rated]
    figures = dict.fromkeys(TITLES) | {"srcc": srcc(ratings[is_rated], held_out)}
    show(f"{run.name}: cross-validated SRCC {figures['srcc']:.3f} on {len(held_out):,} pictures.")

    state = head.train_state()
    state.epochs, state.constant = [replace(state.epochs[-1], cross_val=figures)], None
    real = {photo for photo, row in zip(reader.digests, order, strict=True) if row < len(ratings)}
    return replace(
        head,
        card=replace(head.card, photos=head.card.photos | {"train": len(held_out)}),
        trained_on={photo: known for photo, known in head.trained_on.items() if photo in real},
        validation_scores=held_out.tolist(),
        resume={"progress": asdict(state), "optimizer": None},
    )


def combine(parts: Mapping[str, Checkpoint], rated: Floats) -> Checkpoint:
    """One model whose first layer has a row for each part, and whose second spreads their sum.

    A row gives its part's share of a standard score among the pictures whose features are `rated`.
    """
    first, features = parts["beauty"], torch.tensor(rated).float()
    mean, std = features.mean(dim=0), first.weights["whiten.std"]
    rows = []
    for name, part in parts.items():
        slopes = part.weights["head.0.weight"] / part.weights["whiten.std"]
        rows.append(SHARES[name] * slopes * std / (features @ slopes.T).std())
    levels = torch.tensor(AVA_SCALE.ratings) - MIDDLE
    weights = first.weights | {
        "whiten.mean": mean,
        "head.0.weight": torch.cat(rows),
        "head.0.bias": torch.zeros(len(rows)),
        "head.1.weight": (GAIN * levels / SPREAD**2)[:, None].repeat(1, len(parts)),
        "head.1.bias": -0.5 * (levels / SPREAD) ** 2,
    }
    scores = SavedHead(weights, AVA_SCALE.ratings)([[features]]).detach().double().numpy()
    task = Task(AVA_SCALE, is_classifier=False, label_rule="mean", threshold=MIDDLE)
    card = replace(
        first.card,
        settings=task.resolve(first.card.settings),
        task=task,
        mean_target=AVA_SCALE.distributions(scores).mean(axis=0).tolist(),
        data_digest=digest([part.card.data_digest for part in parts.values()]),
    )
    return Checkpoint(card, weights, trained_on={}, cleared=[], validation_scores=scores.tolist())
