"""Makes `fast`: tunes a small network to imitate the default model, and fits its heads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import cast

import numpy as np
import torch

from foveal.runtime.devices import CPU
from foveal.runtime.terminal import show
from foveal.shards.labels import Floats, Labels, Scale
from foveal.shards.store import Store
from foveal.tools.remake_builtin import student
from foveal.tools.remake_builtin.heads import combine
from foveal.tools.remake_builtin.pictures import Rated, Synthetic, crop
from foveal.tools.remake_builtin.store import build, features_of, relabelled
from foveal.tools.remake_builtin.teacher import ask
from foveal.train.builtin import COMBINED, FAST, part_files
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.metrics import srcc
from foveal.train.models.mobilenet import Mobilenet
from foveal.train.models.ridge.regression import Ridge, fit_ridge
from foveal.train.runs.launch import train
from foveal.train.settings import Settings

SETTINGS = Settings(
    f"{student.__name__}:StudentHead",
    loss=f"{student.__name__}:match_logits",
    batch_size=32,
    keep_copies=True,  # The splits are whole publishers already.
)
TUNING = replace(
    SETTINGS, model=f"{student.__name__}:Student", augment=("flip", "crop"), warmup_steps=30
)
# Real photos of many subjects. The network never trains on them, so they can judge its settings.
HELD_OUT = ("imazen", "Jitesh17", "Obmutescence", "congduytran12", "wikimedia")
# The teacher is slow, and its file holds the rated pictures' scores. So it sees only some of them.
SAMPLE = 1024
SCORE, BEAUTY, QUALITY, EMBEDDING = 0, 1, 2, slice(3, None)  # The columns of its answers.
VARIANCES = (SCORE, 1), (BEAUTY, 0.2), (QUALITY, 0.5), (EMBEDDING, 3)  # Their weights in the loss.


def distil(
    teacher: Mapping[str, Checkpoint],
    rated: Sequence[Rated],
    synthetic: Sequence[Synthetic],
    data: Path,
    work: Path,
) -> dict[str, Checkpoint]:
    """`fast` and its heads by their files' stems, from what `fit_heads` returns."""
    sources = {picture.photo: picture.publisher for picture in rated}
    sources |= {made.photo: sources[made.original] for made in (*synthetic, *crop(rated, data))}
    ids, publishers = list(sources), np.array(list(sources.values()))
    Random(0).shuffle(shuffled := list(range(len(rated) + len(synthetic))))
    asked = sorted({*shuffled[:SAMPLE], *range(len(rated), len(ids))})
    given = ask(teacher, [data / ids[row] for row in asked], work / "teacher").numpy()
    answers = np.full((len(ids), given.shape[1]), np.nan)
    answers[asked] = given
    answers[: len(rated), SCORE] = teacher[COMBINED].validation_scores
    store = build(ids, data, work / FAST)
    splits = ["val" if publisher in HELD_OUT else "train" for publisher in publishers]
    tuned = _tune(store, ids, splits, answers, work / FAST)

    # Half precision halves the file. The heads are fitted after the rounding.
    changed = cast(student.Student, tuned.model(CPU)).trunk.tuned()
    trunk = {f"trunk.{name}": weights.detach().half() for name, weights in changed.items()}
    settings = replace(tuned.card.settings, model="mobilenet", loss=None, fine_tune=False)
    model = Mobilenet(settings, outputs=2)
    model.load_state_dict(trunk, strict=False)
    features = features_of(model, store, ids)
    ridges = _fit_heads(features, model.widths, publishers, answers)

    parts = {}
    for name, ridge in ridges.items():
        card = replace(
            teacher[name].card,
            settings=teacher[name].card.task.resolve(settings),
            schedule={"mobilenet": [*tuned.card.phases, *teacher[name].card.phases]},
            pretrained=tuned.card.pretrained,
            photos=teacher["beauty"].card.photos,
            environment=tuned.card.environment,
        )
        # The teacher's second layer stays, and with it the scale.
        own = {"whiten.mean": ridge.mean, "whiten.std": ridge.scale}
        own |= {"head.0.weight": ridge.weight[None], "head.0.bias": np.array([ridge.bias])}
        weights = teacher[name].weights | {k: torch.tensor(v).float() for k, v in own.items()}
        known = teacher[name].trained_on if name == "beauty" else {}  # It has all the pictures.
        parts[name] = Checkpoint(card, weights, known, cleared=[], validation_scores=[])
    fast = combine(parts, features[: len(rated)])
    fast = replace(fast, weights=model.state_dict() | fast.weights | trunk)
    return {FAST: fast} | {file: parts[name] for name, file in part_files(FAST).items()}


def _tune(
    store: Store, ids: list[str], splits: list[str], answers: Floats, work: Path
) -> Checkpoint:
    """Train a head and then the network. The trainer takes the answers as logits of votes."""
    logits = answers - np.nanmean(answers, axis=0)
    for columns, variance in VARIANCES:
        logits[:, columns] *= np.sqrt(variance / np.nanvar(logits[:, columns], axis=0).sum())
    votes = np.nan_to_num(np.exp(np.column_stack([np.zeros(len(ids)), logits])))
    scale = Scale("votes", tuple(map(float, range(votes.shape[1]))))
    head, network = work / "head", work / "network"
    with relabelled(store, Labels(ids, splits, scale.mean(votes), votes), scale) as ours:
        train(ours, SETTINGS, head, overwrite=True)
        train(ours, TUNING, network, overwrite=True, init=Checkpoint.load(head))
    return Checkpoint.load(network)


def _fit_heads(
    features: Floats, widths: list[int], publishers: np.ndarray, answers: Floats
) -> dict[str, Ridge]:
    """Fit quality first. Where the teacher gave only a score, beauty is the rest of that score."""
    asked, held_out = ~np.isnan(answers[:, QUALITY]), np.isin(publishers, HELD_OUT)
    quality = fit_ridge(features[asked], answers[asked, QUALITY], widths, publishers[asked])
    estimates = (features - quality.mean) / quality.scale @ quality.weight + quality.bias
    qualities = np.where(asked, answers[:, QUALITY], estimates)
    terms = np.column_stack([answers[:, SCORE], qualities, np.ones(len(asked))])
    beauties = terms @ np.linalg.lstsq(terms[asked], answers[asked, BEAUTY])[0]
    beauty = fit_ridge(features, beauties, widths, publishers)
    agreement = srcc(beauties[held_out], beauty.out_of_fold[held_out])
    show(f"fast: SRCC {agreement:.3f} with the teacher's beauty, on the held-out publishers.")
    return {"beauty": beauty, "quality": quality}
