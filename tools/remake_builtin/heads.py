"""Fits the built-in heads on one store of pictures, and combines them."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.devices import CPU
from foveal.runtime.files import write_csv
from foveal.runtime.terminal import show
from foveal.shards.labels import AVA_SCALE, Floats, Labels, Scale
from foveal.shards.recipe import digest
from foveal.shards.store import Store
from foveal.tools.remake_builtin.labels import Pictures
from foveal.tools.remake_builtin.pictures import Rated, synthesize
from foveal.train.builtin import COMBINED
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.data.feature_cache import CachedFeatureLoader, shared_folder
from foveal.train.data.loader import Loader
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


def remake(rated: Sequence[Rated], data: Path, work: Path, out: Path) -> None:
    """Fit the heads on the pictures in `data`, and write them and their combination into `out`."""
    synthetic = synthesize(rated, data)
    ids = [picture.photo for picture in (*rated, *synthetic)]
    store = _build(ids, data, work)
    pictures = Pictures(rated, synthetic, *_features(store, ids))
    with (data / "live/labels.csv").open(encoding="utf-8-sig", newline="") as file:
        live = {f"live/{row['photo']}": float(row["score"]) for row in csv.DictReader(file)}

    # Beauty is validated on whole publishers, since a random split rewards knowing the source.
    publishers = [picture.source.partition("/")[0] for picture in rated]
    copies = dict(zip(store.labels().ids, store.labels().split_keys, strict=True))
    heads = {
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
        table = Labels(ids, ["train"] * len(ids), scores, np.zeros((len(ids), 0)), groups)
        parts[name] = _fit(store, table, SCALES[name], ratings, work / name)
    combined = _combine(parts, torch.tensor(pictures.features[: len(rated)]))
    out.mkdir(parents=True, exist_ok=True)
    for name, checkpoint in (parts | {COMBINED: combined}).items():
        checkpoint.save(out / f"{name}.pt")


def _build(ids: list[str], data: Path, work: Path) -> Store:
    """A store of these pictures. Each head then puts its own labels in place of the row numbers."""
    work.mkdir(parents=True, exist_ok=True)
    table = work / "pictures.csv"
    write_csv(table, [["photo", "score"], *([photo, row] for row, photo in enumerate(ids))])
    spec = DatasetSpec("folder", data, [table], keep_scale=False)
    return build_shards(spec, work / "shards", views=["resized"], compute=Compute("cpu"))


def _features(store: Store, ids: list[str]) -> tuple[Floats, list[int]]:
    """SigLIP's features for each id, and the widths of their blocks."""
    model, reader = Siglip(Siglip.resolve(SETTINGS), outputs=2), store.reader(["resized"])
    model.load_pretrained()
    model.to_device(CPU)
    rows = np.array(list(map({photo: n for n, photo in enumerate(reader.labels.ids)}.get, ids)))
    loader = CachedFeatureLoader(Loader(model, reader, CPU), rows, shared_folder(model, store))
    return loader.table(rows)[:], model.widths


def _fit(store: Store, labels: Labels, scale: Scale, ratings: Floats, run: Path) -> Checkpoint:
    """Train a head. Its figures, percentiles and known photos come from real pictures alone.

    `ratings` are the uncorrected ones, for the first rows of `labels`.
    """
    given, rows = store.labels(), {photo: row for row, photo in enumerate(labels.ids)}
    order = np.array([rows[photo] for photo in given.ids])
    relabelled = replace(store, manifest=replace(store.manifest, scale=scale))
    relabelled.save(replace(labels.take(order), votes=np.zeros((len(order), len(scale.ratings)))))
    try:
        train(relabelled, SETTINGS, run, device="cpu", overwrite=True)
    finally:
        store.save(given)
    head, reader = Checkpoint.load(run), store.reader([])

    order = np.array([rows[photo] for photo in reader.labels.ids])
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


def _combine(parts: Mapping[str, Checkpoint], features: Tensor) -> Checkpoint:
    """One model whose first layer has a row for each part, and whose second spreads their sum.

    A row gives its part's share of a standard score among the pictures that have these `features`.
    """
    first = parts["beauty"]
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
