"""`foveal preview`: one self-contained page of views and, given a run, of its predictions."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from foveal.runtime.devices import find_devices
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import progress, warn
from foveal.runtime.text import pluralize
from foveal.shards.labels import Rows
from foveal.shards.store import Store
from foveal.tools.preview.page import GalleryItem, Page, Scatter
from foveal.tools.preview.tiles import PhotoViews, read_photo_views
from foveal.tools.scoring.command import readable_scores
from foveal.tools.scoring.preprocess import Preprocessor, expand
from foveal.tools.scoring.scorer import Score, Scorer
from foveal.train.evaluation.metrics import TITLES
from foveal.train.evaluation.predictions import predict
from foveal.train.runs.lookup import load_run

GALLERY_SIZE = 6


def preview_store(
    store: Store, count: int, run: Path | None, splits: Sequence[str], device: str
) -> Page:
    """A page of a store's first `count` photos, and of a run's predictions for `splits`."""
    ids = store.reader([]).labels.ids
    summary = f"{pluralize(len(ids), 'photo')}, with {store.manifest.scale}."
    page = Page(store.folder.resolve().name, summary)
    if run:
        _add_predictions(page, store, run, splits, device)
    page.photo_views = read_photo_views(store, ids[:count])
    return page


def _add_predictions(
    page: Page, store: Store, run: Path, splits: Sequence[str], device: str
) -> None:
    """Add the metrics, the scatter plot and the galleries."""
    predictions = predict(run, store, splits, device)
    task, labels, outcomes = predictions.card.task, predictions.labels, predictions.outcomes
    targets = task.targets(labels)
    errors = np.abs(outcomes.predicted - task.scores(targets))

    def gallery(order: Rows) -> list[GalleryItem]:
        rows = order[:GALLERY_SIZE]
        photo_views = read_photo_views(store, labels.take(rows).ids, with_views=False)
        return [
            GalleryItem(
                item,
                outcomes.predicted[row],
                predictions.probabilities[row].tolist(),
                labels.scores[row],
                targets[row].tolist() if labels.has_votes[row] or task.is_classifier else None,
            )
            for item, row in zip(photo_views, rows, strict=True)
        ]

    page.task = task
    page.summary += (
        f" Predictions are {predictions.model}'s, for "
        f"{pluralize(len(labels), 'photo')} in the split {', '.join(splits)}."
    )
    page.figures = {TITLES[name]: v for name, v in outcomes.metrics().items() if v is not None}
    page.scatter = Scatter(task, labels.ids, outcomes.actual, outcomes.predicted)
    page.galleries = {
        "Best": gallery(np.argsort(-outcomes.predicted)),
        "Worst": gallery(np.argsort(outcomes.predicted)),
        "Largest errors": gallery(np.argsort(-errors)),
    }


def preview_photos(paths: Sequence[Path], count: int, run: Path | None, device_name: str) -> Page:
    """A page of the first `count` readable photos in `paths`, and of a run's scores for all."""
    device = find_devices(device_name)[0]
    checkpoint = load_run(run) if run else None
    preprocessor = Preprocessor(checkpoint.card.recipe if checkpoint else {}, None, device)
    files = list(map(str, expand(paths, report=True)))
    scorer = Scorer(checkpoint, device) if checkpoint else None
    scores = []
    if scorer:
        with progress("Scoring", len(files)) as advance:
            scores = list(readable_scores(scorer, files, advance))
        files = [str(score.path) for score in scores]
    photo_views = list(islice(_make_photo_views(preprocessor, files), count))
    if not photo_views:
        raise FovealError(f"Found no readable photo in {', '.join(map(str, paths))}.")
    page = Page("Photos", f"The views of {pluralize(len(photo_views), 'photo')}.", photo_views)
    if scorer:
        _add_scores(page, scorer, preprocessor, scores)
    return page


def _make_photo_views(preprocessor: Preprocessor, files: Sequence[str]) -> Iterator[PhotoViews]:
    for item in chain.from_iterable(preprocessor.batches(files)):
        if item.photo:
            yield PhotoViews(_file_name(item.path), item.photo, item.views)
        else:
            warn(f"skipped {item.path}: {item.error}.")


def _add_scores(
    page: Page, scorer: Scorer, preprocessor: Preprocessor, scores: list[Score]
) -> None:
    """Add galleries of the best and the worst photos."""
    best = sorted(((s.score or 0, str(s.path), s.distribution or ()) for s in scores), reverse=True)
    page.task = scorer.card.task
    model = scorer.builtin or scorer.card.settings.model
    page.summary += f" {model} scored {pluralize(len(scores), 'photo')}."

    def item(score: float, path: str, distribution: Sequence[float]) -> GalleryItem:
        photo = preprocessor.decoders.decode(path)
        return GalleryItem(PhotoViews(_file_name(path), photo, {}), score, distribution)

    for title, ranked in ("Best", best), ("Worst", best[::-1]):
        page.galleries[title] = [item(*row) for row in ranked[:GALLERY_SIZE]]


def _file_name(path: str | None) -> str:
    """Only the file's name, because a page that is shared should not reveal local paths."""
    return Path(str(path)).name
