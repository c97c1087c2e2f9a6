import json
import shutil
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.photos.expand import expand
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.files import lock_folder
from foveal.runtime.weights import WeightsUnavailable
from foveal.tools import Scorer
from foveal.tools.cli import main
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.cli import main as train_main
from foveal.train.models.base import Model
from tests.samples import contents, picture
from tests.scenery import landscape


@pytest.fixture
def photos(tmp_path):
    """Every other photo is dark."""
    (root := tmp_path / "photos").mkdir()
    for n in range(16):
        image = landscape(n, (96, 64)).point(lambda level, n=n: level // (1 + n % 2 * 3))
        image.save(root / f"{n}.png")
    return root


def rate(photos, labels, column="score"):
    rows = [f"{n}.png,{label}\n" for n, label in enumerate(labels)]
    (photos / "ratings.csv").write_text(f"photo,{column}\n" + "".join(rows))


def fit(photos, *options, ok=True):
    words = ["fit", photos, "--out", photos / "run", "--device=cpu", *options]
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (None, [], "Found no ratings"),
        (["3"], ["--scale=1-5"], "Only one photo"),
        (["3"] * 4, ["--scale=1-5"], "All 4 rated photos are rated 3"),
        (["3"] * 4, [], "is the only score, so there is nothing to learn"),
        (["good"] * 4, [], "All 4 rated photos are good"),
        (["1", "5"], ["--stars"], "Found no ratings of yours"),
        (["1", "5"], ["--stars", "--labels=ratings.csv"], "not both"),
        (["1", "5"], ["--init=qualty"], "There is no run at qualty"),
    ],
)
def test_what_cannot_be_fitted_is_refused_before_any_work(photos, labels, options, message):
    if labels:
        rate(photos, labels)
    assert message in fit(photos, *options, ok=False).stderr
    assert not (photos / "run").exists()


def test_a_failed_download_comes_before_the_build(photos, monkeypatch):
    def fail(*_):
        raise WeightsUnavailable("Could not download.")

    monkeypatch.setattr("foveal.train.models.siglip.find_weights", fail)
    rate(photos, "15")
    assert "Could not download" in fit(photos, ok=False).stderr
    assert not (photos / "run").exists()


@pytest.mark.parametrize(("name", "message"), [("run.json", "did not make"), ("a.txt", "other")])
def test_a_folder_with_other_content_is_left_alone(photos, name, message):
    rate(photos, "15")
    (photos / "run").mkdir()
    (photos / "run" / name).write_text("{}")
    assert message in fit(photos, ok=False).stderr
    assert list(contents(photos / "run")) == [name]


@pytest.mark.slow
def test_a_start_that_would_flatter_the_verdict_is_refused(photos, tmp_path):
    rate(photos, "24" * 3)
    fit(photos)
    assert "the run that it replaces" in fit(photos, "--init", photos / "run", ok=False).stderr
    start = Checkpoint.load(photos / "run")
    card = replace(start.card, settings=replace(start.card.settings, fine_tune=True))
    replace(start, card=card).save(tmp_path / "tuned.pt")
    assert "fine-tuned on 6 of" in fit(photos, "--init", tmp_path / "tuned.pt", ok=False).stderr


def count_calls(monkeypatch, *targets):
    """One mock in place of a function, under each of the names that it is imported by."""
    spy = Mock(wraps=resolve_name(targets[0]))
    for target in targets:
        monkeypatch.setattr(target, spy)
    return spy


@pytest.mark.slow
def test_a_fit_does_nothing_twice_and_its_store_keeps_its_decoding(photos, monkeypatch):
    rate(photos, "24" * 2)
    shards, full = photos / "run/shards", {"ingest": {"decode": "full"}}
    build_shards(
        DatasetSpec("folder", photos),
        shards,
        views=["resized"],
        settings=full,
        compute=Compute("cpu"),
    )
    (photos / "run/foveal-fit.json").write_text('{"init": "quality"}')
    built = (shards / "ingest/00000.tar").stat().st_mtime_ns
    loads = count_calls(monkeypatch, "foveal.train.models.siglip.find_weights")
    searches = count_calls(monkeypatch, "foveal.train.data.run_data.find_copies")
    plans = count_calls(
        monkeypatch,
        "foveal.tools.fit.command.plan_build",
        "foveal.pipeline.building.build.plan_build",
    )
    fit(photos)
    assert (loads.call_count, searches.call_count, plans.call_count) == (1, 1, 1)
    assert (shards / "ingest/00000.tar").stat().st_mtime_ns == built
    assert Checkpoint.load(photos / "run").card.recipe["ingest"].get("decode", "full") == "full"


@pytest.mark.slow
def test_the_models_own_scores_are_no_labels_however_they_are_headed_or_rounded(photos):
    words = ["score", str(photos), "--format=json", "--device=cpu"]
    rows = json.loads(CliRunner().invoke(main, words).stdout)
    scores = {Path(row["path"]).name: row["score"] for row in rows}
    rate(photos, [round(scores[f"{n}.png"], 2) for n in range(16)], "rating")
    assert "repeat the scores that Foveal" in fit(photos, ok=False).stderr


def test_two_fits_cannot_share_a_folder(photos):
    with lock_folder(photos / "run"):
        assert "Another Foveal command" in fit(photos, ok=False).stderr


@pytest.mark.slow
@pytest.mark.usefixtures("cache_folder")
def test_a_fit_survives_interruptions_and_encodes_no_photo_twice(photos, monkeypatch):
    encoded, encode, run = [], Model.encode_inputs, photos / "run"

    def counting(self, images, **options):
        encoded.append(len(images["resized"]))
        return encode(self, images, **options)

    def interrupted_fit(*options):
        def stop(*_):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr("foveal.tools.fit.command.accept_replacement", stop)
            return fit(photos, *options, ok=False)

    monkeypatch.setattr(Model, "encode_inputs", counting)
    monkeypatch.setattr("foveal.tools.fit.reference.MIN_REFERENCE", 16)
    (photos / "broken.jpg").write_text("no photo")
    rate(photos, "24" * 6)
    Scorer.load(device="cpu", cache=True)([photos / "0.png", photos / "15.png"])
    interrupted_fit("--init=quality")
    assert sum(encoded) == 16
    picture(0).save(run / "plot.png")
    assert len(list(expand([photos]))) == 17

    # The ratings prefer dark photos, against the start.
    result = fit(photos)
    assert sum(encoded) == 16 and "broken.jpg" in result.stderr
    assert "The model follows your ratings" in result.stdout
    assert "built-in quality model, on the same photos: SRCC -0." in result.stdout
    first = Checkpoint.load(run)
    assert len(first.validation_scores) == 16

    rate(photos, "24" * 6 + "15")
    assert "Warning" not in interrupted_fit().stderr  # The scale widens.
    assert Checkpoint.load(run).digest() == first.digest()
    report = json.loads(fit(photos, "--json").stdout)
    Scorer.load(run, "cpu", cache=True)(photos)
    assert sum(encoded) == 16
    assert report == json.loads((run / "foveal-fit.json").read_text())
    assert report["labels"] == ["ratings.csv"]
    assert (report["init"], report["model"]["n"]) == ("quality", 14)
    assert Checkpoint.load(run).card.task.scale.ratings == (1, 2, 3, 4, 5)

    # A start that knows every photo has no effect on the verdict.
    shutil.copy(run / "best.pt", earlier := photos.parent / "earlier.pt")
    rate(photos, ["bad", "good"] * 7, "label")
    with_start, without = (
        json.loads(fit(photos, "--json", "--init", init).stdout) for init in (earlier, "none")
    )
    assert with_start["model"] == without["model"] and without["metric"] == "auc"
    assert (with_start["baseline"]["n"], without["baseline"]["n"]) == (0, 14)

    for n in 14, 15:
        (photos / f"{n}.png").unlink()
    assert "no percentiles" in fit(photos).stderr
    assert Checkpoint.load(run).validation_scores == []

    words = ["run", f"--shards={run}/shards", f"--out={run}", "--model=siglip", "--overwrite"]
    assert CliRunner().invoke(train_main, [*words, "--protocol=all"]).exit_code == 0
    assert "did not make" in fit(photos, ok=False).stderr


@pytest.mark.slow
def test_a_fit_learns_from_a_gallerys_choices(photos, tmp_path):
    rows = [f"{n}.png,,,,{'keep' if n % 2 else 'reject'},," for n in range(16)]
    header = "path,key,fingerprint,group,choice,rating,best"
    (choices := tmp_path / "choices.csv").write_text("\n".join([header, *rows]))
    words = fit(photos, "--labels", choices).stdout
    assert "cross-validated on 64 pairs: pair accuracy" in words and "typical one" in words
    report = json.loads((photos / "run/foveal-fit.json").read_text())
    assert report["model"]["value"] > 0.8 > 0.5 > report["baseline"]["value"]
    assert (report["labels"], report["scale"]) == (["choices.csv"], "pairs of photos")

    rows[1], rows[3] = "1.png,,,,keep,5,", "3.png,,,,keep,3,"
    choices.write_text("\n".join([header, *rows]))
    report = json.loads(fit(photos, "--json").stdout)
    assert (report["metric"], report["also"]["metric"]) == ("pair_accuracy", "srcc")
    assert report["model"]["value"] > 0.8 and report["scale"] == "scores from 1 to 5"
