"""A trained run's predictions for the photos of a store, on any rating scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from foveal.runtime.devices import prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.files import atomic_write
from foveal.runtime.terminal import say, warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.copies.twins import HELD_OUT
from foveal.shards.labels import Floats, Rows
from foveal.shards.recipe import digest
from foveal.shards.store import Store
from foveal.train import distributed
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.recipe_check import with_decoding_of
from foveal.train.data.feature_cache import (
    CachedFeatureLoader,
    shared_folder,
    with_shared_features,
)
from foveal.train.data.loader import Loader
from foveal.train.data.run_data import Leaks, RunData
from foveal.train.evaluation.results import NoPhotos, Results, rows_in
from foveal.train.metrics import PhotoResults, warn_of_collapse
from foveal.train.models import get_model
from foveal.train.models.base import Model
from foveal.train.runs.lookup import is_unfinished, load_run
from foveal.train.settings import Settings

NEARLY_ALL = 0.9


@dataclass(frozen=True, kw_only=True)
class Predictions(Results):
    """The results of one run. Unless `same_scale`, `card.task` does not apply to the labels."""

    card: Card

    @property
    def probabilities(self) -> Floats:
        return self.outcomes.probabilities


def predict(
    run: Path,
    store: Store,
    splits: Sequence[str],
    device_name: str = "auto",
    cache: Path | None = None,
    *,
    keep_copies: bool = False,
) -> Predictions:
    """Predict the photos in `splits` with a run's folder, a checkpoint file or a built-in model.

    Copies of its training photos are left out of val and test, and out of every split of another
    data set, unless `keep_copies` is set. With `cache`, the predictions are kept in that file until
    the weights or photos change.
    """
    return Predictor(store, device_name, keep_copies).predict(run, splits, cache)


class Predictor:
    """Predicts one store's photos with one run after another, loading a backbone only once."""

    def __init__(self, store: Store, device_name: str, keep_copies: bool) -> None:
        self.store, self._keep_copies = store, keep_copies
        self._device = distributed.rank_device(device_name)
        self._loaded: tuple[object, Model] | None = None
        self._left_out: set[int] = set()  # Each is named once, though every fold leaves it out.

    def load(self, run: Path) -> Checkpoint:
        """Open a run, and refuse it if the store makes its views in another way."""
        card = (checkpoint := load_run(run)).card
        if checkpoint.builtin:  # Its training photos were too small for the decoding to matter.
            card = replace(card, recipe=with_decoding_of(self.store, card.recipe))
        card.check_fits(self.store)
        return checkpoint

    def check(self, run: Path) -> None:
        """Refuse a run that lacks its code or its views, and say which run it is."""
        try:
            card = self.load(run).card
            get_model(card.settings.model)
            self.store.reader(card.views)
        except FovealError as error:
            raise FovealError(f"Cannot evaluate {run}. {error}") from None

    def is_own_data(self, checkpoint: Checkpoint) -> bool:
        """Whether this is the data set that the run was made on, even if relabelled or grown."""
        card, manifest = checkpoint.card, self.store.manifest
        digests = set(self.store.reader([]).digests)
        trained = digests.intersection(checkpoint.trained_on)
        held_out = digests.intersection(checkpoint.cleared)
        if checkpoint.cleared and not held_out:  # Any others are those of its --init.
            return False
        is_alike = (card.dataset, card.task.scale) == (manifest.dataset, manifest.scale)
        has_its_photos = is_alike and 2 * len(trained) >= card.photos["train"]
        return has_its_photos or len(trained | held_out) >= NEARLY_ALL * len(digests)

    def predict(
        self, run: Path, splits: Sequence[str], cache: Path | None = None, *, is_own: bool = False
    ) -> Predictions:
        """As the function `predict`. With `is_own`, this is known to be the run's own data."""
        checkpoint = self.load(run)
        if is_unfinished(run):
            warn(f"{run} is unfinished, so these figures are of its best epoch so far.")
        card, scale = checkpoint.card, self.store.manifest.scale
        task = card.task if card.task.scale == scale else None
        is_own = is_own or self.is_own_data(checkpoint)
        # A run's protocol belongs to its own data, and one that held nothing out tests nothing.
        settings = card.settings if is_own and card.settings.protocol != "all" else Settings()
        if not task:
            settings = replace(settings, max_variance=None)
        data = RunData.of(self.store, card.views, settings)
        rows = rows_in(data, splits, task)

        known = data.copies_of_trained(rows, checkpoint.trained_on, checkpoint.cleared)
        leaks = {r: n for r, n in known.items() if not is_own or data.labels.splits[r] in HELD_OUT}
        all_leaks = (data.copies_of_validation(rows) if is_own else {}) | leaks
        if leaks and not self._keep_copies and (not is_own or set(splits) <= set(HELD_OUT)):
            rows = self._without_leaks(run, rows, leaks)
        if counted := [all_leaks[row] for row in rows.tolist() if row in all_leaks]:
            warn(
                f"{run} trained or validated on copies of held-out photos, which inflates the "
                f"results. It affects {len(counted):,}: {summarize_names(counted, 10)}."
            )

        probabilities = self._cached_probabilities(checkpoint, data, rows, cache)
        labels, scores = data.labels.take(rows), card.task.scores(probabilities)
        warn_of_collapse(card.task, scores)
        return Predictions(
            card=card,
            model=checkpoint.builtin or card.settings.model,
            protocol=data.protocol,
            scale=scale,
            labels=labels,
            repeats={run.name: PhotoResults.of(task, labels, probabilities, scores)},
            output_names=card.task.output_names,
            task=task,
            mean_target=card.mean_target,
            trained_on=np.isin(rows, list(known)),
            leaks=list(all_leaks.values()),
            pairs_touching=data.pairs_touching(splits),
        )

    def _without_leaks(self, run: Path, rows: Rows, leaks: Leaks) -> Rows:
        if len(leaks) == len(rows):
            raise NoPhotos(
                f"{run} trained on a copy of every photo in this split, so none is left to "
                "evaluate. Evaluate it on other photos or, to count them anyway, add --keep-copies."
            )
        if not self._left_out.issuperset(leaks):
            say(
                f"Left {pluralize(len(leaks), 'photo')} out of the figures, as {run} trained on "
                f"their copies: {summarize_names(list(leaks.values()), 10)}."
            )
        self._left_out.update(leaks)
        return np.setdiff1d(rows, list(leaks))

    def _cached_probabilities(
        self, checkpoint: Checkpoint, data: RunData, rows: Rows, cache: Path | None
    ) -> Floats:
        if not cache:
            return self._probabilities(checkpoint, data, rows)
        key = digest([checkpoint.digest(), data.digests(rows)])
        if cache.exists() and key in (cached := np.load(cache)):
            return cached[key]
        probabilities = self._probabilities(checkpoint, data, rows)
        with atomic_write(cache) as file:
            np.savez(file, allow_pickle=False, **{key: probabilities})
        return probabilities

    def _probabilities(self, checkpoint: Checkpoint, data: RunData, rows: Rows) -> Floats:
        prepare(self._device)
        loader = Loader(model := self._model(checkpoint), data.reader, self._device)
        card = checkpoint.card
        is_frozen = card.own_code and all(p.frozen for p in card.schedule[card.settings.model])
        if model.backbone_is_pretrained or is_frozen:  # The next fold will want these features.
            return CachedFeatureLoader(loader, rows, shared_folder(model, self.store)).predict(rows)
        return with_shared_features(loader, self.store, rows).predict(rows)

    def _model(self, checkpoint: Checkpoint) -> Model:
        """The checkpoint's model. Another fold or seed of the last one only replaces weights."""
        card, weights = checkpoint.card, checkpoint.weights
        settings = replace(card.settings, seed=0, fold=None, threshold=None)
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        kind = settings, card.pretrained, card.own_code, shapes
        if self._loaded and self._loaded[0] == kind:
            model = self._loaded[1]
            if weights.keys() <= (state := model.state_dict()).keys():
                model.load_weights(state | weights)
                model.to_device(self._device)
                return model
        self._loaded = None  # Free its memory first.
        self._loaded = kind, checkpoint.model(self._device)
        return self._loaded[1]
