import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import openpyxl
import pyarrow.parquet
import pytest
import torch
from click.testing import CliRunner
from PIL import Image, ImageDraw, ImageFont
from skimage import data

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.errors import FovealError
from foveal.tools import Score, Scorer, cli
from foveal.tools.remake_builtin.distil import HELD_OUT, distil
from foveal.tools.remake_builtin.heads import fit_heads
from foveal.tools.remake_builtin.pictures import Rated, download, read_ratings, synthesize
from foveal.tools.remake_builtin.synthetic import FAULTS
from foveal.tools.score.arguments import load_model, split_arguments
from foveal.tools.score_files.writer import Columns, write_scores
from foveal.train import cli as train_cli
from foveal.train.builtin import FOLDER, NAMES, PARTS, terms_of
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.metrics import srcc
from foveal.train.runs.lookup import load_run
from tests.degradations import darken, defocus, shake
from tests.samples import picture, run

PHOTOS = Path("photos")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PHOTOS.mkdir()
    for number in range(2):
        picture(number).save(PHOTOS / f"{number}.jpg")


@pytest.fixture(scope="module")
def scorer():
    return Scorer.load(device="cpu")


def invoke(group, *words):
    result = CliRunner().invoke(group.main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


def model_for(*words, builtin=None):
    return load_model(split_arguments(list(map(Path, words)), builtin)[0], builtin)


def test_the_heads_are_small_and_carry_their_terms_and_training_photos():
    assert sum(file.stat().st_size for file in FOLDER.glob("*.*")) < 10_000_000
    combined, beauty, quality, fast = map(load_builtin, NAMES)
    assert combined.trained_on == beauty.trained_on | quality.trained_on
    assert fast.trained_on.keys() == combined.trained_on.keys()
    assert "Apache License" in terms_of("fast")["fast"]
    assert len(combined.validation_scores) == len(read_ratings())
    for name in NAMES:
        terms = "".join(terms_of(name).values())
        assert "NOTICE ENDS" in terms and "model-labelled" in terms and "research only" not in terms


@pytest.mark.slow
def test_no_photo_of_oasis_was_fitted_on(reference_data):
    photos = sorted(reference_data.glob("oasis/images/*"))
    digests = {Ingest().from_file(photo).digest for photo in photos}
    assert len(digests) == 576 and not digests & load_builtin("builtin").trained_on.keys()


@pytest.mark.parametrize(
    "file", ["run.json", "best.pt", "last.pt", "curves.png", "tensorboard", ".lock"]
)
@pytest.mark.parametrize("folder", ["run", "quality"])
def test_a_broken_run_is_never_replaced_by_a_built_in_model(folder, file):
    Path(folder).mkdir()
    Path(folder, file).touch()
    with pytest.raises(FovealError, match=r"best\.pt"):
        model_for(folder, PHOTOS)


def test_an_unfinished_run_is_refused_unless_its_checkpoint_is_named():
    Path("run").mkdir()
    shutil.copy(FOLDER / "beauty.pt", "run/best.pt")
    Path("run/run.json").write_text('{"progress": {"finished": false}}')
    with pytest.raises(FovealError, match="unfinished"):
        model_for("run", PHOTOS)
    assert model_for("run/best.pt", PHOTOS).builtin is None


@pytest.mark.parametrize(
    ("words", "builtin", "error"),
    [
        (["runs/typo", "photos"], None, "no checkpoint at runs/typo"),
        (["empty.pt", "photos"], None, "damaged"),
        (["empty.pt", "photos"], "quality", "Drop one"),
        (["quality"], None, "Add the photos"),
    ],
)
def test_unclear_arguments_are_errors(words, builtin, error):
    Path("empty.pt").touch()
    with pytest.raises(FovealError, match=error):
        model_for(*words, builtin=builtin)


def test_a_name_means_a_run_then_a_folder_of_photos_then_the_built_in_model(capsys):
    assert model_for("quality", PHOTOS).builtin == "quality"
    shutil.copytree(PHOTOS, "quality")
    arguments = [Path("quality"), PHOTOS]
    assert split_arguments(arguments, None) == (None, arguments)
    assert "--model quality" in capsys.readouterr().err
    assert load_run("quality").builtin == model_for(*arguments, builtin="quality").builtin
    for name in "quality/best.pt", "renamed":
        shutil.copy(FOLDER / "beauty.pt", name)
        assert model_for(Path(name).parts[0], PHOTOS).digest() == load_builtin("beauty").digest()


@pytest.mark.parametrize("form", ["csv", "json", "jsonl", "parquet", "xlsx"])
def test_every_format_has_the_heads_and_the_model_and_is_refused_as_labels(form):
    scores = [
        Score(f"{n}.jpg", 5.0 + n, 1.0, 50.0, (0.25, 0.75), None, 4.5, 70.5, "builtin")
        for n in range(2)
    ]
    path = PHOTOS / f"scores.{form}"
    with path.open("wb") as file:
        write_scores(scores, Columns(["1", "2"], "builtin"), form, file)
    row = {
        "csv": lambda: next(csv.DictReader(path.read_text().splitlines())),
        "json": lambda: json.loads(path.read_text())[0],
        "jsonl": lambda: json.loads(path.read_text().splitlines()[0]),
        "parquet": lambda: pyarrow.parquet.read_table(path).to_pylist()[0],
        "xlsx": lambda: {
            c[0].value: c[1].value for c in openpyxl.load_workbook(path).active.columns
        },
    }[form]()
    cells = [f"{name}={value}" for name, value in row.items()]
    assert cells[-7:-4] == ["beauty=4.5", "quality=70.5", "model=builtin"]
    assert list(row)[-4:] == ["width", "height", "fingerprint", "model_id"]
    with pytest.raises(FovealError, match="Foveal"):
        build_shards(DatasetSpec("folder", PHOTOS, [path]), Path("shards"), views=["resized"])


@pytest.mark.slow
def test_a_folder_is_scored_with_no_run_and_each_head_alone_agrees(scorer):
    done = run("foveal", "score", PHOTOS, "--format=csv", "--sort")
    assert "built-in model `builtin`" in done.stderr
    rows = {row["path"]: row for row in csv.DictReader(io.StringIO(done.stdout))}
    for score in scorer(PHOTOS):
        assert float(rows[score.path]["score"]) == pytest.approx(score.score, abs=0.02)
    for head, other in ("beauty", "quality"), ("quality", "beauty"):
        alone = invoke(cli, "score", PHOTOS, "--model", head, "--format=json")
        for row in json.loads(alone.stdout):
            assert row["model"] == head and other not in row
            assert row["score"] == pytest.approx(float(rows[row["path"]][head]), rel=0.005)


def spoiled_copies(photo):
    """Made by other code than the heads' synthetic pictures, and with another font."""
    blank = [Image.new("RGB", photo.size, colour) for colour in ("black", "grey", "white")]
    marked, page = photo.copy(), Image.new("RGB", (600, 800), "white")
    font = ImageFont.load_default(photo.width / 20)
    corner = photo.width - 10, photo.height - 10
    ImageDraw.Draw(marked).text(corner, "(c) Example Studio", "white", font, anchor="rs")
    ImageDraw.Draw(page).text((40, 40), Scorer.__doc__ * 3, "black", ImageFont.load_default(14))
    upscaled = photo.reduce(4).resize(photo.size)
    blurred = defocus(photo, 0.004), shake(photo, 0.02, 0.5)
    return [*blurred, darken(photo, 0.25), upscaled, marked, page, *blank]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee"])
@pytest.mark.parametrize("model", ["builtin", "fast"])
def test_spoiled_copies_and_pages_score_below_the_original(scorer, model, name):
    scorer = scorer if model == "builtin" else Scorer.load(model, "cpu")
    photo = Image.fromarray(getattr(data, name)())
    original, *copies = scorer([photo, *spoiled_copies(photo)])
    assert max(copy.quality for copy in copies) < original.quality
    assert max(copy.score for copy in copies) < original.score


@pytest.mark.slow
@pytest.mark.parametrize("model", ["builtin", "fast"])
def test_the_graph_gives_every_score(model):
    scorer = Scorer.load(model, "cpu", "fp32")  # A graph merges no tokens.
    invoke(cli, "export", *{model} - {"builtin"})
    session = onnxruntime.InferenceSession("model.onnx")
    images, names = np.array([picture(n, (224, 224)) for n in range(3)]), ["score", *PARTS]
    for name, values in zip(names, session.run(names, {"resized": images}), strict=True):
        assert values == pytest.approx([getattr(s, name) for s in scorer(images)], rel=0.01)
    terms = json.loads(session.get_modelmeta().custom_metadata_map["terms"])
    assert all(text in terms for text in terms_of(model).values())


@pytest.mark.slow
def test_evaluate_preview_and_init_take_a_built_in_model(store_copy):
    shards = "--shards", store_copy.folder
    result = json.loads(invoke(train_cli, "evaluate", "quality", *shards, "--json").stdout)
    assert (result["model"], result["splits"], result["trained_on"]) == ("quality", ["test"], 0)
    assert result["mae"] is None and -1 <= result["srcc"] <= 1
    invoke(cli, "preview", PHOTOS, "--run", "beauty", "--count=1")
    assert "beauty scored 2 photos" in Path("preview.html").read_text()
    invoke(train_cli, "run", *shards, "--init", "builtin", "--out", "run")
    assert Checkpoint.load("run").trained_on.keys() > load_builtin("builtin").trained_on.keys()


@pytest.mark.slow
def test_a_download_that_fails_is_one_line(tmp_path):
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "FOVEAL_WEIGHTS": ""}
    done = run("foveal", "score", PHOTOS, ok=False, env=os.environ | offline)
    size, error = done.stderr.splitlines()
    assert "372 MB" in size and "Could not download" in error


@pytest.mark.slow
def test_fast_scores_and_starts_a_fit_with_no_download(tmp_path):
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "FOVEAL_WEIGHTS": ""}
    for number in range(12):
        picture(number).save(PHOTOS / f"{number}.jpg")
    Path("l.csv").write_text("photo,score\n" + "".join(f"{n}.jpg,{n % 5 + 1}\n" for n in range(12)))
    env = os.environ | offline
    done = run("foveal", "score", PHOTOS, "--model=fast", "--format=json", env=env)
    assert json.loads(done.stdout)[0].keys() >= {"score", *PARTS, "percentile", "group"}
    run("foveal", "fit", PHOTOS, "--labels=l.csv", "--init=fast", "--out=run", env=env)
    fitted, fast = Checkpoint.load("run").weights, load_builtin("fast").weights
    assert all(torch.equal(fitted[k].half(), v) for k, v in fast.items() if k.startswith("trunk."))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "least"), [("builtin", 0.68), ("fast", 0.6)])
def test_the_models_agree_with_people(reference_data, model, least):
    rows = [line.split() for line in (reference_data / "oasis/photonet_dataset.txt").open()]
    scores = Scorer.load(model, "cpu")(reference_data / f"oasis/images/{r[1]}.jpg" for r in rows)
    assert srcc(np.array([float(r[3]) for r in rows]), np.array([s.score for s in scores])) > least


def test_a_missing_picture_is_fetched_and_cut_to_what_was_rated(tmp_path):
    (source := tmp_path / "owner/name/abc/a b.png").parent.mkdir(parents=True)
    image = Image.new("RGB", (1600, 800), "red")
    image.paste("blue", (800, 0, 1600, 400))
    image.save(source)
    row = Rated(
        "appeal/0.jpg", "50", "", "art", "CC0", "owner/name", "abc", "a b.png", "0.5 0 1 0.5"
    )
    download(row, tmp_path, tmp_path.as_uri())
    pixels = np.asarray(Image.open("appeal/0.jpg"))
    assert pixels.shape == (192, 384, 3) and pixels[..., 2].min() > 240
    with pytest.raises(FovealError, match="Cannot download"):
        download(row._replace(photo="appeal/1.jpg", commit="gone"), tmp_path, tmp_path.as_uri())


@pytest.mark.slow
def test_the_remade_model_joins_its_heads_and_knows_only_real_pictures(tmp_path, monkeypatch):
    for name, fault in FAULTS.items():
        monkeypatch.setitem(FAULTS, name, fault._replace(pictures=1))
    monkeypatch.setattr("foveal.tools.remake_builtin.subjects.IMAGENET_CLASSES", 10)
    Path("live").mkdir()
    rated = []
    for n in range(8):
        picture(n).save(f"live/{n}.jpg")
        row = f"live/{n}.jpg", f"{10 * n}", f"{n % 2}", "art", "", ("a", "b", HELD_OUT[0])[n % 3]
        rated.append(Rated(*row, "", "", ""))
    Path("live/labels.csv").write_text(
        "photo,score\n" + "".join(f"{n}.jpg,{9 * n}\n" for n in range(6))
    )
    inputs = rated, synthesize(rated, tmp_path), tmp_path, tmp_path / "work"
    teacher = fit_heads(*inputs)

    heads = combined, beauty, quality = [teacher[name] for name in NAMES[:3]]
    assert (len(beauty.trained_on), len(quality.validation_scores)) == (8, 6)
    slopes, *parts = (c.weights["head.0.weight"] / c.weights["whiten.std"] for c in heads)
    assert torch.cosine_similarity(slopes, torch.cat(parts)).min() > 0.999
    assert np.mean(combined.validation_scores) == pytest.approx(5.5, abs=0.2)

    distil(teacher, *inputs)["fast"].save(Path("fast.pt"))
    scores = [s.score for s in Scorer.load("fast.pt", "cpu")(row.photo for row in rated)]
    assert scores == pytest.approx(Checkpoint.load("fast.pt").validation_scores, abs=0.01)
    assert np.corrcoef(scores, combined.validation_scores)[0, 1] > 0.5
