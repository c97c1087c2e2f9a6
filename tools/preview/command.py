"""The pages of `foveal preview` that show views: of a store, or of photo files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from foveal.pipeline.building.store_stages import configure_stages
from foveal.pipeline.photos.expand import expand
from foveal.runtime import plugins
from foveal.runtime.devices import find_devices, prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import progress, warn
from foveal.runtime.text import command, pluralize
from foveal.shards.store import Store
from foveal.tools.preview.evaluation import Evaluation
from foveal.tools.preview.gallery import make_gallery, shortened
from foveal.tools.preview.page import Page
from foveal.tools.preview.tiles import PhotoViews, read_photo_views
from foveal.tools.score_files.groups import find_groups
from foveal.tools.score_files.row import Score
from foveal.tools.score_files.writer import DIGITS
from foveal.tools.scorer.preprocess import Preprocessor
from foveal.tools.scorer.scorer import Scorer
from foveal.train.checkpoints.card import Card
from foveal.train.evaluation.predictions import predict
from foveal.train.models import model_class
from foveal.train.runs.lookup import load_run

SCORES_FILE = Path("scores.csv")


def preview_store(
    store: Store, count: int, run: Path | None, splits: Sequence[str], device: str
) -> Page:
    """A page of a store's first `count` photos, or of a run's predictions for `splits`."""
    ids, title = store.reader([]).labels.ids, store.folder.resolve().name
    summary = f"{pluralize(len(ids), 'photo')}, with {store.manifest.scale}."
    if not run:
        return Page(title, summary, read_photo_views(store, ids[:count]))
    predictions = predict(run, store, splits, device)
    ids = predictions.labels.ids
    summary += (
        f" Predictions are {predictions.model}'s, for "
        f"{pluralize(len(ids), 'photo')} in the split {', '.join(splits)}."
    )
    photo_views = read_photo_views(store, ids[:count], _inputs(predictions.card))
    return Page(title, summary, photo_views, Evaluation.of(predictions, store))


def preview_photos(paths: Sequence[Path], count: int, device_name: str) -> Page:
    """A page of every view of the first `count` readable photos in `paths`."""
    recipe = configure_stages(None, {}).recipe.parameters  # With the stages of any --plugin.
    preprocessor = Preprocessor(recipe, None, find_devices(device_name)[0])
    files = list(map(str, expand(paths, report=True)))
    photo_views = list(islice(_make_photo_views(preprocessor, files), count))
    if not photo_views:
        raise _no_photo(paths)
    summary = f"The views of {len(photo_views):,} of {pluralize(len(files), 'photo')}."
    return Page("Photos", summary, photo_views)


def score_and_preview(
    paths: Sequence[Path], count: int, run: Path, room: int, device_name: str
) -> Page:
    """Score the photos in `paths`, for a gallery of `room` photos and the views of `count`."""
    checkpoint, device = load_run(run), find_devices(device_name)[0]
    prepare(device)
    card, files = checkpoint.card, list(map(str, expand(paths, report=True)))
    scores = _score(Scorer(checkpoint, device, cache=True), files)
    readable = [str(score.path) for score in scores if not score.error]
    if not readable:
        raise _no_photo(paths)
    words = *map(shortened, (run, *paths)), "--out", SCORES_FILE, *plugins.options()
    gallery = make_gallery(scores, room, SCORES_FILE)
    gallery = replace(gallery, score_command=command("foveal", "score", *words))
    preprocessor = Preprocessor(card.recipe, card.views, device)
    photo_views = list(_make_photo_views(preprocessor, readable[:count], _inputs(card)))
    model = checkpoint.builtin or card.settings.model
    summary = f"{model} scored {pluralize(len(readable), 'photo')}."
    return Page("Photos", summary, photo_views, gallery=gallery)


def _score(scorer: Scorer, files: list[str]) -> list[Score]:
    """Scores that are grouped and rounded as in a file, so that `foveal select` counts alike."""
    scores = []
    with progress("Scoring", len(files)) as advance:
        for score in scorer.stream(files, signatures=True):
            advance(1)
            if score.score is None:
                warn(f"skipped {score.path}: {score.error}.")
            value, quality = (n and round(n, DIGITS) for n in (score.score, score.quality))
            scores.append(replace(score, score=value, quality=quality))
    groups = find_groups(scores)
    return [replace(score, group=groups[row]) for row, score in enumerate(scores)]


def _inputs(card: Card) -> list[str]:
    """The images that the run's model takes."""
    columns = model_class(card.settings).columns_for(card.settings)
    return list(dict.fromkeys(chain(*columns)))


def _make_photo_views(
    preprocessor: Preprocessor, files: Sequence[str], inputs: Sequence[str] | None = None
) -> Iterator[PhotoViews]:
    for item in chain.from_iterable(preprocessor.batches(files)):
        if item.photo:
            # Only the file's name, because a page that is shared should not reveal local paths.
            yield PhotoViews(Path(str(item.path)).name, item.photo, item.views, inputs)
        else:
            warn(f"skipped {item.path}: {item.error}.")


def _no_photo(paths: Sequence[Path]) -> FovealError:
    return FovealError(f"Found no readable photo in {', '.join(map(str, paths))}.")
