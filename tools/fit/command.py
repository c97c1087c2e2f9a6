"""The steps of `foveal fit`: check, build, fit, judge, and swap the new run in."""

import json
import os
import shutil
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from foveal.pipeline.building.build import run_build
from foveal.pipeline.building.planning import plan_build
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.report import show_summary
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.devices import CPU, find_devices, prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.files import inside, lock_folder, write_if_changed
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.run_files import BEST, FIT_REPORT, LAST, REPLACEMENT, SUMMARY
from foveal.runtime.terminal import progress, say
from foveal.runtime.text import command, pluralize
from foveal.runtime.threads import in_batches
from foveal.shards.labels import Floats, Labels, Rows
from foveal.shards.manifest import SplitSource
from foveal.shards.reader import Reader
from foveal.shards.status import status_of
from foveal.shards.store import MANIFEST_NAME, Store, open_shards
from foveal.tools.fit.reference import reference_scores
from foveal.tools.fit.verdict import NO_START, Report, judge
from foveal.tools.scorer.backbone import Backbone
from foveal.tools.scorer.scorer import Scorer
from foveal.train.builtin import COMBINED, NAMES
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.recipe_check import with_decoding_of
from foveal.train.data.feature_cache import (
    PHOTOS_PER_FILE,
    CachedFeatureLoader,
    FeatureCache,
    shared_folder,
)
from foveal.train.data.loader import Loader
from foveal.train.data.run_data import RunData
from foveal.train.models import fits_head_in_one_step
from foveal.train.models.base import Model
from foveal.train.runs.directory import accept_replacement, complete_swap
from foveal.train.runs.launch import train
from foveal.train.runs.plan import inherit_architecture
from foveal.train.settings import Settings

STORE = "shards"
NAMED_STARTS = *NAMES, NO_START
# No person's ratings follow a model this closely, over so many distinct values.
ECHO_CORRELATION, ECHO_VALUES = 0.99, 10


def fit_folder(
    source: DatasetSpec, out: Path, init: str | None, prune: bool, compute: Compute
) -> Report:
    """Fit a model on every rated photo, and put it in `out` in place of the last fit's."""
    _check_folder(out)  # Before the lock, which would leave its file there.
    with lock_folder(out), ExitStack() as store_lock:
        complete_swap(out)
        _check_folder(out)  # The swap may have been another command's.
        init = init or _last_init(out)
        if init not in NAMED_STARTS and Path(init).resolve().is_relative_to(out.resolve()):
            raise FovealError("A fit cannot start from the run that it replaces. Leave out --init.")
        baseline = _load_baseline(init)
        shards, card = inside(out, STORE), baseline.card
        recipe = card.recipe
        if has_store := (shards / MANIFEST_NAME).exists():
            store_lock.enter_context(lock_folder(shards))
            recipe = with_decoding_of(open_shards(shards), recipe)  # Or every photo is rebuilt.
        plan = plan_build(source, shards, card.views, recipe, None, prune=prune)
        _check_ratings(plan.labels or plan.store.labels(), plan.store, source)
        model = baseline.model(CPU)  # Now, so that a failed download wastes no build.

        start = {"init": init if init in NAMED_STARTS else _relative_path(init, out)}
        if not (out / SUMMARY).exists():
            _write_report(out, start)  # It marks the folder as this command's.
        if not has_store:  # Only now, so that a killed fit leaves no files in an unmarked folder.
            store_lock.enter_context(lock_folder(shards))
        # Folds need every group, and an earlier fit may have missed some.
        store = run_build(plan, compute, regroup=True)
        with redirect_stdout(sys.stderr):
            show_summary(replace(status_of(store), pairs={}))  # A fit has no splits.
        if store.manifest.split_source is not SplitSource.HASH:
            say("The labels' splits are ignored: every rated photo trains, and is cross-validated.")
        _check_ratings(store.reader([]).labels, store, source)  # Less the unreadable photos.

        # A half-made run is begun again, since a fit from cached features is quick.
        shutil.rmtree(new := inside(out, REPLACEMENT), ignore_errors=True)
        figures = _fit(store, source, new, baseline, model, init != NO_START, compute.device)
        report = start | {"labels": _label_names(store)} | figures
        _write_report(new, report)
        accept_replacement(out)
    return report


def _fit(
    store: Store,
    source: DatasetSpec,
    run: Path,
    baseline: Checkpoint,
    model: Model,
    is_start: bool,
    device_name: str,
) -> Report:
    """Train `model`, which has the weights of `baseline`, into `run`. Return the figures."""
    settings = inherit_architecture(baseline, Settings(protocol="all", fine_tune=False), ())
    data = RunData.of(store, baseline.card.views, settings)
    rows = data.rows(["train"])
    trained_on = data.with_known_signatures(baseline.trained_on)
    seen = np.isin(rows, list(data.copies_of_trained(rows, trained_on)))
    if is_start and seen.any() and baseline.card.settings.fine_tune:
        raise FovealError(
            f"The --init run was fine-tuned on {seen.sum():,} of these photos, so no fair verdict "
            f"is possible. Give --init {COMBINED}, or a run that was not fine-tuned."
        )
    prepare(device := find_devices(device_name)[0])
    model.to_device(device)
    backbone = Backbone(baseline, device, cache=True, loaded=model)
    # Only Foveal's own `resized` can stand in for its photo.
    if baseline.card.views == ["resized"] and not baseline.card.own_stages:
        model.features_precision = backbone.precision
        scorer = Scorer(baseline, device, backbone=backbone)
        _take_features(scorer, data.reader, rows, FeatureCache(shared_folder(model, store)))
    features = shared_folder(model, store)
    loader = CachedFeatureLoader(Loader(model, data.reader, device), rows, features)
    baseline_scores = baseline.card.task.scores(loader.predict(rows))
    fair = data.labels.has_score[rows] & ~seen
    _refuse_echo(data.labels.scores[rows][fair], baseline_scores[fair])

    # With the other photos cleared, training does not search for their copies again.
    init = replace(baseline, cleared=data.digests(rows[~seen])) if is_start else None
    settings = settings if is_start else replace(settings, init=None)
    train(store, settings, run, device=device_name, init=init, model=model)
    fitted, labels = Checkpoint.load(run), data.labels.take(rows)
    task, scores = fitted.card.task, np.array(fitted.validation_scores)
    scorer = Scorer(fitted, device, backbone=backbone)
    reference = reference_scores(scorer, fitted.validation_scores, source.root, labels)
    for name in BEST, LAST:
        replace(Checkpoint.load(run / name), validation_scores=reference).save(run / name)
    figures = judge(labels, task, scores, baseline_scores, seen)
    return figures | {"scale": str(task.scale), "percentile_reference": len(reference)}


def _take_features(scorer: Scorer, reader: Reader, rows: Rows, features: FeatureCache) -> None:
    """Give training the features that scoring uses, which the scorer's cache may already hold."""
    rows = features.missing(reader.digests, rows)
    scores = scorer.stream((reader.read("resized", row) for row in rows), features=True)
    with progress("Computing features", len(rows)) as advance:
        for group in in_batches(rows, PHOTOS_PER_FILE):
            found = []
            for score in islice(scores, len(group)):
                found.append([score.features])
                advance(1)
            features.add([reader.digests[row] for row in group], np.array(found))


def _check_folder(out: Path) -> None:
    if (out / SUMMARY).exists() and not (out / FIT_REPORT).exists():
        raise FovealError(
            f"{out} holds a run that `foveal fit` did not make. Give --out another folder."
        )
    check_output_folder(out, FIT_REPORT)


def _last_init(out: Path) -> str:
    """The start is remembered, so that leaving --init out never changes the model's terms."""
    if not (path := inside(out, FIT_REPORT)).exists():
        return COMBINED
    try:
        init = os.fspath(json.loads(path.read_bytes())["init"])
    except (ValueError, LookupError, TypeError):
        raise FovealError(f"{path} is damaged. Give --init, such as --init {COMBINED}.") from None
    if init not in NAMED_STARTS:
        init = os.path.normpath(out.resolve() / init)
    if init != COMBINED:
        say(f"Using the last fit's {command('--init', init)}.")
    return str(init)


def _relative_path(run: str, out: Path) -> str:
    """The path from `out`, since a whole path may be private. It never spells a built-in's name."""
    path, out = Path(run).resolve(), out.resolve()
    # On Windows, no relative path leads to another drive.
    return f"{os.path.relpath(path, out) if path.drive == out.drive else path}/"


def _load_baseline(init: str) -> Checkpoint:
    """The model to compare with: the start, or the built-in model if there is none."""
    if init in NAMED_STARTS:
        return load_builtin(COMBINED if init == NO_START else init)
    if not Path(init).exists():
        names = ", ".join(NAMED_STARTS)
        raise FovealError(f"There is no run at {init}. Give --init {names} or a siglip run.")
    checkpoint = Checkpoint.load(init)
    if not fits_head_in_one_step(model := checkpoint.card.settings.model):
        raise FovealError(f"{init} is a run of {model}. Give --init a siglip run, or {COMBINED}.")
    return checkpoint


def _check_ratings(labels: Labels, store: Store, source: DatasetSpec) -> None:
    """Refuse ratings that nothing can be learnt from."""
    rated = labels.take(np.flatnonzero(labels.has_label))
    if not rated:
        raise FovealError(
            f"Found no ratings for the photos in {source.root}. Give --labels FILE, a table with "
            "a column of file names and a column of ratings."
        )
    if len(set(rated.split_keys)) < 2:
        raise FovealError("Only one photo is rated, counting copies as one. Rate 10 or more.")
    if len(rated.pairs.decided):
        return
    if not len(scores := rated.scores[rated.has_score]):
        raise FovealError("Every pair is a tie, so there is nothing to learn. Pick some winners.")
    if np.ptp(scores) == 0:
        score, count = scores[0], pluralize(len(scores), "rated photo")
        is_binary = store.manifest.scale.kind == "binary"
        label = ("good" if score else "bad") if is_binary else f"rated {score:g}"
        raise FovealError(
            f"All {count} are {label}, so there is nothing to learn. "
            "Rate some photos that you like and some that you do not."
        )


def _label_names(store: Store) -> list[str]:
    """The names of the tables that the labels came from, or else `stars`."""
    source = store.manifest.label_source
    return list(map(os.path.basename, source.tables if source else ())) or ["stars"]


def _refuse_echo(labels: Floats, scores: Floats) -> None:
    """Refuse the model's own scores as labels, under any heading and however they were rounded."""
    if len(set(labels)) >= ECHO_VALUES and np.corrcoef(labels, scores)[0, 1] > ECHO_CORRELATION:
        raise FovealError(
            "The labels repeat the scores that Foveal already gives these photos, so there is "
            "nothing to learn. Give people's ratings, with --labels or --stars."
        )


def _write_report(folder: Path, report: Report) -> None:
    write_if_changed(inside(folder, FIT_REPORT), json.dumps(report, indent=2).encode())
