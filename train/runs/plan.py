"""Checks a run against its shards and describes it, before anything is written."""

import platform
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Self

import torch

from foveal.runtime import plugins
from foveal.runtime.devices import describe
from foveal.runtime.errors import FovealError
from foveal.shards.copies.signatures import FLAT_SIGNATURE
from foveal.shards.copies.twins import HELD_OUT
from foveal.shards.labels import Rows
from foveal.shards.recipe import digest
from foveal.shards.store import Store
from foveal.train import distributed
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.recipe_check import check_init
from foveal.train.data.run_data import Leaks, RunData
from foveal.train.data.task import Task
from foveal.train.engine.losses import LOSSES
from foveal.train.engine.trainer import MIN_VALIDATION_PHOTOS
from foveal.train.models import MODELS, get_model, model_class
from foveal.train.models.base import Model
from foveal.train.models.inputs import input_size, views_of
from foveal.train.runs.method import new_model, resolve_method
from foveal.train.schedule import PhasePlan, resolve_schedule, with_options
from foveal.train.settings import Settings, option_name

LIBRARIES = ("foveal", "torch", "torchvision", "timm", "numpy", "pillow")


@dataclass(frozen=True)
class RunPlan:
    """A run that is ready to train: its card, its data, and its model with no weights loaded."""

    card: Card
    data: RunData
    model: Model
    device: torch.device
    init: Checkpoint | None
    # The photos that are left out: copies of held-out ones, and held-out ones that `init` has seen.
    copies: Leaks
    seen_by_init: Leaks

    @classmethod
    def create(
        cls,
        store: Store,
        settings: Settings,
        device_name: str,
        init: Checkpoint | None = None,
        model: Model | None = None,
    ) -> Self:
        """Resolve every default, leave out the copies, and check that the run can train."""
        model_type = model_class(settings)
        settings = model_type.resolve(settings)
        device = distributed.rank_device(device_name)
        views = views_of(model_type.columns_for(settings))
        settings = replace(settings, input_size=input_size(store.manifest.recipe, views))
        if init and (earlier := init.card.settings.input_size) != settings.input_size:
            raise FovealError(
                f"--init was trained on views of {earlier} px, and these have "
                f"{settings.input_size}. Leave it out, or use shards with views of {earlier} px."
            )
        data = RunData.of(store, views, settings)
        copies: Leaks = {}
        seen_by_init: Leaks = {}
        if not settings.keep_copies:
            if init:
                held_out = data.rows(HELD_OUT)
                # A version 1 run knows its photos by digest alone, which follows the decoding.
                by_digest = set(init.trained_on.values()) == {FLAT_SIGNATURE}
                if by_digest and len(held_out) and init.card.dataset == store.manifest.dataset:
                    check_init(init.card.recipe, store)
                init = replace(init, trained_on=data.with_known_signatures(init.trained_on))
                seen_by_init = data.copies_of_trained(held_out, init.trained_on, init.cleared)
                data.leave_out(seen_by_init)
            copies = data.copies_of_held_out()
            data.leave_out(copies)
        candidates = data.labels.take(data.rows(["train"]))
        if not candidates:
            what = "pair with both photos" if data.labels.pairs else "photo"
            raise FovealError(f"{store.folder} has no {what} in the train split.")
        task = Task.choose(settings, store.manifest, model_type.is_classifier, candidates)
        rows = {split: data.rows([split], task) for split in ("train", "val", "test")}
        targets = task.targets(data.labels)
        totals = targets[rows["train"]].sum(axis=0)
        if task.is_classifier and task.scale.kind != "pairs" and not totals.all():
            is_binary = task.scale.kind == "binary"
            fix = "Label more photos" if is_binary else "Choose a --threshold between their means"
            raise FovealError(
                f"Training needs both classes, and has {totals[0]:.0f} low and {totals[1]:.0f} "
                f"high photos ({task.rule}). {fix}."
            )
        if "fine_tune" in model_type.options:
            settings = replace(settings, fine_tune=bool(settings.fine_tune))
            _check_enough_photos(settings, rows)
        used: list[object] = [
            [data.digests(r), targets[r].round(9).tolist()] for r in (rows["train"], rows["val"])
        ]
        train = data.labels.take(rows["train"])
        if data.labels.pairs:
            pairs = train.pairs, data.labels.take(rows["val"]).pairs
            used += [[each.rows.tolist(), each.votes.tolist()] for each in pairs]
        schedule = _parents_schedules(settings, task)
        torch.manual_seed(settings.seed)
        if model is None:
            model = new_model(model_type, settings, task.outputs)
        else:
            model.reset_head(task.outputs)
        phases = schedule[settings.model] = _plan_phases(model, settings)
        settings = resolve_method(settings, model, phases, task, has_pairs=bool(data.labels.pairs))
        card = Card(
            settings=task.resolve(resolve_schedule(settings, phases)),
            schedule=schedule,
            pretrained=[],  # Known once they are loaded.
            task=task,
            views=views,
            recipe=store.manifest.recipe.parameters_for(views),
            dataset=store.manifest.dataset,
            protocol=data.protocol,
            photos={split: len(rows[split]) for split in rows},
            mean_target=task.mean_target(train),
            data_digest=digest(used),
            environment=_environment(device, model),
            stage_versions=store.manifest.recipe.versions_for(views),
            own_code=_own_code_digests(settings),
            stage_code=store.manifest.recipe.code_for(views),
        )
        return cls(card, data, model, device, init, copies, seen_by_init)

    def trained_on(self) -> dict[str, bytes]:
        """The digest and signature of each training photo, those of `init` included."""
        rows = self.data.rows(["train"], self.card.task)
        own = zip(self.data.digests(rows), map(bytes, self.data.signatures[rows]), strict=True)
        return dict(sorted(((self.init.trained_on if self.init else {}) | dict(own)).items()))

    def cleared(self) -> list[str]:
        """The digests of the held-out photos, once their copies are out of training."""
        held_out = self.data.digests(self.data.rows(HELD_OUT))
        return [] if self.card.settings.keep_copies else sorted(set(held_out))


def inherit_architecture(init: Checkpoint, settings: Settings, chosen: Collection[str]) -> Settings:
    """`settings` with the earlier run's architecture, which no `chosen` option may contradict."""
    inherited = replace(settings, **init.card.architecture, init=init.digest())
    model = model_class(inherited)
    for name in init.card.architecture:
        asked = replace(inherited, **{name: getattr(settings, name)})
        if name in chosen and model.resolve(asked) != inherited:
            raise FovealError(f"--init decides {option_name(name)}, so leave that option out.")
    return inherited


def _check_enough_photos(settings: Settings, rows: dict[str, Rows]) -> None:
    """A ridge head needs photos to compare, and validation has to judge any fine-tuning."""
    if len(rows["train"]) < 2:
        raise FovealError(f"{settings.model} needs at least 2 training photos. Rate more photos.")
    if settings.fine_tune and len(rows["val"]) < MIN_VALIDATION_PHOTOS:
        raise FovealError(
            f"--fine-tune needs {MIN_VALIDATION_PHOTOS} validation photos to tell whether it "
            f"helped, and there are {len(rows['val'])}. Leave it out, or rate more photos."
        )


def _plan_phases(model: Model, settings: Settings) -> list[PhasePlan]:
    """The model's phases with the user's options applied."""
    defaults = [
        PhasePlan(p.name, p.epochs, p.optimizer, p.lr, p.weight_decay, not p.unfrozen, p.anneals)
        for p in model.phases()
    ]
    return with_options(defaults, settings)


def _own_code_digests(settings: Settings) -> dict[str, str]:
    """The digest of the run's model and of its loss, by name, if they are the user's."""
    own = {}
    if settings.model not in MODELS:
        own[settings.model] = plugins.identity("model", settings.model).digest
    if settings.loss and settings.loss not in LOSSES:
        own[settings.loss] = plugins.identity("loss", settings.loss).digest
    return own


def _parents_schedules(settings: Settings, task: Task) -> dict[str, list[PhasePlan]]:
    """The phases of each of the model's parents, which can differ from its own."""
    parents = () if settings.init else get_model(settings.model).parents
    with torch.device("meta"):  # No weights are needed.
        return {
            name: _plan_phases(get_model(name)(settings, task.outputs), settings)
            for name in parents
        }


def _environment(device: torch.device, model: Model) -> dict[str, str]:
    """The hardware and the library versions, for the card."""
    own = "bfloat16" if model.uses_bfloat16(device) else "float32"
    return {
        "device": describe(device),
        **({"processes": str(distributed.world_size())} if distributed.is_distributed() else {}),
        "precision": model.features_precision or own,
        "python": platform.python_version(),
        **{library: version(library) for library in LIBRARIES},
    }
