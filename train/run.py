"""Sets a run up in its folder: checks it, trains what it starts from, and resumes it."""

import platform
import shutil
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np
import torch

from foveal.runtime.devices import CPU, describe, find_devices, has_fast_bfloat16, prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.files import check_folder_is_ours, exclusive, inside
from foveal.runtime.terminal import say
from foveal.shards.recipe import digest
from foveal.shards.store import Store
from foveal.train.checkpoint import BEST, LAST, SUMMARY, Card, Checkpoint
from foveal.train.data import Data
from foveal.train.diagnoses import warn_of_collapse, warn_of_leaks
from foveal.train.history import CURVES, LOG, Progress
from foveal.train.inputs import views_of
from foveal.train.loop import Trainer
from foveal.train.models import MODELS, model_class
from foveal.train.models.base import Model
from foveal.train.record import Record, write_summary
from foveal.train.settings import Settings, option_name
from foveal.train.task import Task

LIBRARIES = ("foveal", "torch", "torchvision", "timm", "numpy", "pillow")
ARCHITECTURE = ("model", "backbone", "tap", "views")


@dataclass(frozen=True)
class Run:
    """A run that has been checked against its shards. Nothing is written yet."""

    card: Card
    data: Data
    model: Model
    device: torch.device

    @classmethod
    def plan(cls, store: Store, settings: Settings, device_name: str) -> Self:
        chosen = model_class(settings)
        device = find_devices(device_name)[0]
        views = views_of(chosen.columns_for(settings))
        data = Data.of(store, views, settings)
        candidates = data.labels.take(data.rows(["train"]))
        if not candidates:
            raise FovealError(f"{store.folder} has no photo in the train split.")
        task = Task.choose(settings, store.manifest, chosen.is_classifier, candidates)
        rows = {split: data.rows([split], task) for split in ("train", "val", "test")}
        targets = task.targets(data.labels)
        totals = targets[rows["train"]].sum(axis=0)
        if task.is_classifier and not totals.all():
            raise FovealError(
                f"Training needs both classes, and has {totals[0]:.0f} low and {totals[1]:.0f} "
                f"high photos ({task.rule}). Choose another --threshold or --label-rule."
            )
        used = [
            [data.digests(rows[s]), targets[rows[s]].round(9).tolist()] for s in ("train", "val")
        ]
        card = Card(
            settings=settings,
            task=task,
            views=views,
            recipe=store.manifest.recipe.parameters_for(views),
            dataset=store.manifest.dataset,
            protocol=data.protocol,
            photos={split: len(found) for split, found in rows.items()},
            mean_target=(totals / totals.sum()).tolist(),
            data_digest=digest(used),
            environment=_environment(device),
        )
        torch.manual_seed(settings.seed)
        model = chosen(settings, task.outputs)
        return cls(card, data, model, device)

    def earlier(self, folder: Path) -> Checkpoint | None:
        """The last checkpoint of this same run in `folder`. Any other run there is refused."""
        check_folder_is_ours(folder, SUMMARY)
        saved = [name for name in (LAST, BEST) if (folder / name).exists()]
        if not saved:
            return None
        checkpoint = Checkpoint.load(inside(folder, saved[0]))
        card = checkpoint.card
        advice = "Give --out another folder, or replace that run with --overwrite."
        if differences := card.settings.differences(self.card.settings):
            raise FovealError(f"{folder} holds a run with {', '.join(differences)}. {advice}")
        if (card.data_digest, card.task) != (self.card.data_digest, self.card.task):
            raise FovealError(f"{folder} holds a run on other photos, labels or splits. {advice}")
        card.check_fits(self.data.store)
        return checkpoint if checkpoint.resume else None


def is_finished(last: Checkpoint | None) -> bool:
    return bool(last and last.resume and last.resume["progress"]["finished"])


def train(
    store: Store,
    settings: Settings,
    folder: Path,
    *,
    device: str = "auto",
    overwrite: bool = False,
    save_seconds: float = 60,
    init: Checkpoint | None = None,
    parents: dict[str, Path] | None = None,
) -> None:
    """Train into `folder`, or finish the same run there.

    It starts from `init`, else from its model's parents, which are runs of their own: in the
    folders that `parents` gives, or in subfolders.
    """
    run = Run.plan(store, settings, device)
    card, model = run.card, run.model
    check_folder_is_ours(folder, SUMMARY)
    with exclusive(folder):
        last = None if overwrite else run.earlier(folder)
        if is_finished(last):
            say(f"{folder} is already finished.")
            return
        if last:
            say(f"Resuming {folder} from its last checkpoint.")
            model.load_state_dict(last.weights)
        elif init:
            model.take_over(init.weights)
        else:
            model.load_pretrained()
            # Classes are balanced in training, so a classifier starts undecided.
            model.start_at(
                torch.tensor([0.5, 0.5] if card.task.is_classifier else card.mean_target)
            )
        if overwrite:
            _remove_run(folder)
        if not last:
            write_summary(folder, card, Progress())
        if model.parents and not (last or init):
            homes = parents or {name: inside(folder, name) for name in model.parents}
            for name in model.parents:
                parent = replace(settings, model=name)
                train(
                    store,
                    parent,
                    homes[name],
                    device=device,
                    save_seconds=save_seconds,
                    parents=homes,
                )
            model.warm_start([Checkpoint.load(homes[name]).model(CPU) for name in model.parents])
        _fit(run, folder, last, save_seconds)


def _fit(run: Run, folder: Path, last: Checkpoint | None, save_seconds: float) -> None:
    card, data = run.card, run.data
    counts = ", ".join(f"{count:,} {split}" for split, count in card.photos.items())
    say(f"Training {card.settings.model} on {run.device}. Photos: {counts} ({card.protocol}).")
    trained_on = set(data.digests(data.rows(["train"], card.task)))
    warn_of_leaks(data.leaks(data.rows(["val", "test"], card.task), trained_on))
    prepare(run.device)
    run.model.place(run.device)
    with closing(Record(folder, card, data, last, save_seconds)) as record:
        Trainer(run.model, data, record, run.device).train(
            last.resume["optimizer"] if last and last.resume else None
        )
    warn_of_collapse(card.task, np.array(record.validation_scores))


def starting_from(init: Checkpoint, settings: Settings, chosen: Collection[str]) -> Settings:
    """`settings` with the earlier run's architecture, which no `chosen` option may contradict."""
    architecture = {name: getattr(init.card.settings, name) for name in ARCHITECTURE}
    for name in chosen:
        if name in architecture and getattr(settings, name) != architecture[name]:
            raise FovealError(f"--init decides {option_name(name)}, so leave that option out.")
    return replace(settings, **architecture, init=init.digest())


def _remove_run(folder: Path) -> None:
    """Only what a run writes: anything else that the user keeps there stays."""
    for name in BEST, LAST, CURVES:
        (folder / name).unlink(missing_ok=True)
    if (folder / LOG).is_dir():
        shutil.rmtree(inside(folder, LOG))
    for name in MODELS:
        if (folder / name / SUMMARY).exists():
            _remove_run(inside(folder, name))


def _environment(device: torch.device) -> dict[str, str]:
    return {
        "device": describe(device),
        "precision": "bfloat16" if has_fast_bfloat16(device) else "float32",
        "python": platform.python_version(),
        **{library: version(library) for library in LIBRARIES},
    }
