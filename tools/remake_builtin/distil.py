"""Makes `fast`: tunes a small network to imitate the default model, and fits its heads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from foveal.runtime.devices import CPU
from foveal.runtime.terminal import progress, show
from foveal.shards.labels import AVA_SCALE, Floats, Labels, Scale
from foveal.shards.store import Store
from foveal.tools.remake_builtin import student
from foveal.tools.remake_builtin.heads import combine
from foveal.tools.remake_builtin.pictures import Rated, Synthetic, crop
from foveal.tools.remake_builtin.store import build, features_of, relabelled
from foveal.tools.remake_builtin.subjects import mobilenet_direction
from foveal.tools.scorer.scorer import Scorer
from foveal.train.builtin import COMBINED, FAST, part_files
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.metrics import srcc
from foveal.train.models.mobilenet import Mobilenet
from foveal.train.models.ridge.head import SavedHead
from foveal.train.models.ridge.regression import feature_shares, summarize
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
EMBEDDING_WIDTH, COMPONENTS = 768, 128
# The columns of the teacher's answers, and their weights in the loss.
COLUMNS = {"beauty": 0, "quality": 1}
VARIANCES = (COLUMNS["beauty"], 1), (COLUMNS["quality"], 0.5), (slice(len(COLUMNS), None), 3)
# Chosen on the held-out publishers. Cross-validation would mislead, as the network knows the rest.
PENALTY = 3
SUBJECTS_SHARE = 0.2  # In standard deviations of beauty, as in the teacher's labels.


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
    answers = _ask(teacher, [data / photo for photo in ids])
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

    mean, scale, _ = summarize(features, model.widths, np.empty((0, sum(model.widths))))
    standard, held_out = (features - mean) / scale, np.isin(publishers, HELD_OUT)
    targets, real = answers[:, : len(COLUMNS)], slice(len(rated))
    direction, spread = mobilenet_direction(), targets[real, COLUMNS["beauty"]].std()
    subjects = np.pad(direction, (len(scale) - len(direction), 0)) * scale
    subjects *= SUBJECTS_SHARE * spread / (standard[real] @ subjects).std()

    def fit_heads(rows: NDArray[np.bool]) -> Floats:
        heads = _ridge(standard[rows], targets[rows], model.widths)
        heads[:, COLUMNS["beauty"]] += subjects
        return heads

    parts, trial, heads = {}, fit_heads(~held_out), fit_heads(np.ones_like(held_out))
    for name, column in COLUMNS.items():
        agreement = srcc(answers[held_out, column], standard[held_out] @ trial[:, column])
        show(f"fast: SRCC {agreement:.3f} with the teacher's {name}, on the held-out publishers.")
        card = replace(
            teacher[name].card,
            settings=teacher[name].card.task.resolve(settings),
            schedule={"mobilenet": [*tuned.card.phases, *teacher[name].card.phases]},
            pretrained=tuned.card.pretrained,
            photos=teacher["beauty"].card.photos,
            environment=tuned.card.environment,
        )
        # The teacher's second layer stays, and with it the scale.
        own = {"whiten.mean": mean, "whiten.std": scale}
        own |= {"head.0.weight": heads.T[[column]], "head.0.bias": targets.mean(axis=0)[[column]]}
        weights = {k: v for k, v in teacher[name].weights.items() if k.startswith("head.1.")}
        weights |= {k: torch.tensor(v).float() for k, v in own.items()}
        known = teacher[name].trained_on if name == "beauty" else {}  # It has all the pictures.
        parts[name] = Checkpoint(card, weights, known, cleared=[], validation_scores=[])
    fast = combine(parts, features[real])
    fast = replace(fast, weights=model.state_dict() | fast.weights | trunk)
    return {FAST: fast} | {file: parts[name] for name, file in part_files(FAST).items()}


def _ridge(features: Floats, targets: Floats, widths: Sequence[int]) -> Floats:
    system = features.T @ features + np.diag(PENALTY / feature_shares(widths, tilt=0))
    return np.linalg.solve(system, features.T @ (targets - targets.mean(axis=0)))


@torch.no_grad()
def _ask(teacher: Mapping[str, Checkpoint], paths: Sequence[Path]) -> Floats:
    """For each picture: each head's first layer, and the main components of its embedding."""
    scorer = Scorer(replace(teacher[COMBINED], builtin=COMBINED, parts=dict(teacher)), CPU)
    rows = []
    with progress("Asking the teacher", len(paths)) as advance:
        for score in scorer.stream(paths, features=True):
            rows.append(score.features)
            advance(1)
    features = torch.tensor(np.array(rows))
    heads = (SavedHead(teacher[name].weights, AVA_SCALE.ratings) for name in COLUMNS)
    levels = (head.head[0](head.whiten(features)) for head in heads)
    embeddings = torch.nn.functional.normalize(features[:, -EMBEDDING_WIDTH:])
    components = embeddings @ torch.linalg.eigh(embeddings.T.cov())[1][:, -COMPONENTS:]
    return torch.column_stack([*levels, components]).double().numpy()


def _tune(
    store: Store, ids: list[str], splits: list[str], answers: Floats, work: Path
) -> Checkpoint:
    """Train a head and then the network. The trainer takes the answers as logits of votes."""
    logits = answers - answers.mean(axis=0)
    for columns, variance in VARIANCES:
        logits[:, columns] *= np.sqrt(variance / logits[:, columns].var(axis=0).sum())
    votes = np.exp(np.column_stack([np.zeros(len(ids)), logits]))
    scale = Scale("votes", tuple(map(float, range(votes.shape[1]))))
    head, network = work / "head", work / "network"
    with relabelled(store, Labels(ids, splits, scale.mean(votes), votes), scale) as ours:
        train(ours, SETTINGS, head, overwrite=True)
        train(ours, TUNING, network, overwrite=True, init=Checkpoint.load(head))
    return Checkpoint.load(network)
