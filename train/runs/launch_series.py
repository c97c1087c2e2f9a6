"""Trains or resumes every run of a series, once it is known that all of them can train."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.files import inside, lock_folder
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.run_files import SERIES
from foveal.runtime.terminal import say
from foveal.shards.store import Store
from foveal.train import distributed
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.runs.directory import START_ANEW, RunMismatch, RunStatus, inspect_run_dir
from foveal.train.runs.launch import train
from foveal.train.runs.plan import RunPlan
from foveal.train.runs.series import Series, read_series
from foveal.train.settings import Settings


def train_series(
    store: Store,
    settings: Settings,
    folder: Path,
    *,
    folds: int | None = None,
    seeds: Sequence[int] | None = None,
    device: str = "auto",
    overwrite: bool = False,
    save_seconds: float = 60,
    init: Checkpoint | None = None,
) -> Card:
    """Train each fold with each seed into a subfolder of `folder`. Return the last run's card."""
    if folds and (settings.fold or settings.protocol != Settings.protocol):
        raise FovealError("--folds makes splits of its own, so leave out --fold and --protocol.")
    if folds and folds > (photos := len(store.labels())):
        raise FovealError(f"--folds {folds} is more than the store's {photos} photos. Lower it.")
    if seeds and settings.seed != Settings.seed:
        raise FovealError("--seeds replaces --seed, so leave one of them out.")
    series = Series(folds, sorted(set(seeds or [settings.seed])), [])
    runs = {
        name: replace(settings, seed=seed, fold=fold or settings.fold)
        for name, (seed, fold) in series.members().items()
    }
    with ExitStack() as lock:

        def begin() -> list[str]:
            check_output_folder(folder, SERIES)  # Before the lock, which leaves its file there.
            lock.enter_context(lock_folder(folder))
            pending = _to_train(store, runs, folder, device, overwrite, init)
            replace(series, pending=pending).save(folder)
            return pending

        pending = distributed.run_on_rank_zero(begin)
        for number, (name, run) in enumerate(runs.items(), 1):
            say(f"Run {number} of {len(runs)}: {name}.")
            card = train(
                store,
                run,
                inside(folder, name),
                device=device,
                overwrite=overwrite and name in pending,
                save_seconds=save_seconds,
                init=init,
            )
            pending = [other for other in pending if other != name]
            if distributed.is_rank_zero():
                replace(series, pending=pending).save(folder)
    return card


def _to_train(
    store: Store,
    runs: dict[str, Settings],
    folder: Path,
    device: str,
    overwrite: bool,
    init: Checkpoint | None,
) -> list[str]:
    """The runs that need training. An interrupted --overwrite keeps those that it has replaced."""
    earlier = read_series(folder)
    listed = list(earlier.members()) if earlier else []
    if not overwrite and (dropped := [name for name in listed if name not in runs]):
        raise FovealError(
            f"{folder} holds other folds or seeds, such as {dropped[0]}. {START_ANEW}"
        )
    replaced = set(listed) - set(earlier.pending) if earlier and earlier.pending else set()
    pending, cards = [], []
    for name, settings in runs.items():
        run, card = inside(folder, name), RunPlan.create(store, settings, device, init).card
        try:
            status, _, longer = inspect_run_dir(run, card, store, may_extend=not overwrite)
            cards.append(longer or card)
        except RunMismatch as error:
            if not overwrite:
                raise FovealError(f"{error} {START_ANEW}") from None
            status = RunStatus.NEW
        if status != RunStatus.FINISHED or (overwrite and name not in replaced):
            pending.append(name)
    _check_one_schedule(folder, cards)
    return pending


def _check_one_schedule(folder: Path, cards: list[Card]) -> None:
    """Refuse to mix runs whose last phase grows with new ones, in which every phase would."""
    for grown in (card for card in cards if card.phases[-1].first_epochs):
        if any(card.schedule != grown.schedule for card in cards):
            head = grown.settings.head_epochs
            fix = f"Add --head-epochs {head}. " if head and len(grown.schedule) == 1 else ""
            raise FovealError(
                f"The runs in {folder} would have different schedules, since more --epochs "
                f"lengthen only the last phase of those that have begun. {fix}{START_ANEW}"
            )
