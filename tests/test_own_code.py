"""A user's own models and stages: what is imported, what is refused and what is kept safe."""

import json
import os
import pickle
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError
from foveal.runtime.files import PARTIAL_SUFFIX, SHARED_SUFFIX, atomic_write, lock_folder
from foveal.shards import open_shards
from foveal.tools import Scorer
from foveal.tools.score.journal import Journal
from foveal.train.checkpoints.checkpoint import Checkpoint, read_summary, write_summary
from foveal.train.runs.plan import RunPlan
from foveal.train.settings import Settings
from tests.own_code import as_a_new_process, edit, invoke, write_examples
from tests.pipeline.building.test_remote import Cluster
from tests.samples import SPLITS, contents, picture, rated_folder, run

BUILD = "pipeline build-shards --dataset folder --root photos --out shards --device cpu"
TRAIN = "train run --shards shards --out run --device cpu --epochs 1"
WITH_STAGE = f"{BUILD} --views inverted --plugin my_stages"
MARK = "\nopen('imported', 'w').close()\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path)
    rated_folder(tmp_path / "photos", 5, (96, 64), SPLITS)


def read(view):
    return np.stack([sample[view] for sample in open_shards("shards").samples([view])])


def leave_a_mark_on_import(*files):
    for file in files:
        Path(file).write_text(Path(file).read_text() + MARK)


def test_a_checkpoint_names_its_code_and_imports_none():
    edit("my_models.py", '"resized"', '"inverted"')
    invoke(f"{WITH_STAGE} --set resize.size=96 --set invert.white=99")
    next_command = invoke(f"{TRAIN} --model my_models.py:MeanColour").partition("Next: ")[2]
    invoke(next_command)  # Evaluation needs the model, and not the stage.
    card = Checkpoint.load("run").card
    assert (card.settings.model, card.settings.input_size) == ("my_models:MeanColour", 96)
    assert card.recipe["invert"] == {"class": "my_stages:Invert", "white": 99}
    assert card.stage_versions["invert"] == 1

    leave_a_mark_on_import("my_models.py", "my_stages.py")
    for line in "train evaluate run --shards shards", "foveal score run photos":
        assert "add `--plugin my_models`" in invoke(line, ok=False)
    with pytest.raises(FovealError, match="`import my_models`"):
        Scorer.load("run")
    assert not Path("imported").exists()
    for file in "my_models.py", "my_stages.py":
        edit(file, MARK, "")

    score = "foveal score run photos --format json"
    assert "add `--plugin my_stages`" in invoke(f"{score} --plugin my_models", ok=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEAL_PLUGINS", "my_models my_stages")
        invoke(f"{score} --out scores.json")
    assert len(json.loads(Path("scores.json").read_text())) == 5

    edit("my_models.py", "Linear(3", "Linear(6")
    assert "do not fit my_models:MeanColour" in invoke(next_command, ok=False)

    edit("my_models.py", "Linear(6", "Linear(3")
    edit("my_stages.py", "    white: int", "    version = 2\n    white: int")
    invoke(WITH_STAGE)
    assert "trained on version 1 of the stage invert" in invoke(next_command, ok=False)


def test_a_run_notices_an_edit_of_its_model_or_loss_but_not_of_the_rest_of_the_file():
    invoke(f"{BUILD} --views resized")
    edit("my_models.py", "class Mean", "WHITE = 255\n\n\nclass Mean")
    edit("my_models.py", "/ 255", "/ WHITE")
    train = f"{TRAIN} --model my_models:MeanColour --loss my_losses:total_variation"
    evaluate = invoke(train).partition("Next: ")[2]

    edit("my_models.py", "class Mean", "class Other(Model): ...\n\n\n# A comment.\nclass Mean")
    assert "already finished" in invoke(train) and "edited" not in invoke(evaluate)
    edit("my_losses.py", "/ 2", "/ 3")
    assert "my_losses:total_variation was edited" in invoke(train, ok=False)
    edit("my_models.py", "WHITE = 255", "WHITE = 128")
    assert "my_models:MeanColour was edited" in invoke(train, ok=False)
    assert "has been edited since" in invoke(evaluate, ok=False)
    shutil.copytree("run", "before")
    invoke(f"{train} --overwrite")
    assert "edited" not in invoke(evaluate)
    assert "edited" in invoke("train compare run before --shards shards --plugin my_models", False)


def test_ordinary_torch_code_trains_and_shares_its_frozen_features():
    invoke(f"{BUILD} --views resized")
    trunk = "\n        self.trunk = nn.PReLU().bfloat16()"
    edit("my_models.py", "Linear(3, outputs)", f"Linear(3, outputs, bias=False){trunk}")
    edit("my_models.py", "    columns", '    options = ("backbone",)\n    columns')
    edit("my_losses.py", ".sum(dim=1) / 2", " @ targets.new_ones(targets.shape[1])")
    train = f"{TRAIN} --model my_models:MeanColour --loss my_losses:total_variation"
    invoke(invoke(f"{train} --seeds 0,1").partition("Next: ")[2])
    assert len(list(Path("shards/features").iterdir())) == 1
    invoke(f"{train} --backbone other --out other")
    assert len(list(Path("shards/features").iterdir())) == 2

    edit("my_losses.py", "    return", "    logits = logits / logits.std(dim=0)\n    return")
    assert "equal predictions" in invoke(f"{train} --out nan", ok=False)


def test_a_store_works_without_its_stage_and_never_loses_the_views():
    invoke(WITH_STAGE)
    inverted = read("inverted")
    leave_a_mark_on_import("my_stages.py")
    assert "class=my_stages:Invert" in invoke("pipeline status --shards shards")
    invoke("pipeline pack --shards shards --views inverted --out pack")
    invoke("foveal preview --shards shards --out preview.html")
    invoke(f"{BUILD} --views padded,inverted")
    invoke("pipeline run-stage resize --shards shards")
    invoke("pipeline run-stage pad --shards shards --set pad.size=64")

    before = contents(Path("shards"))
    picture(9, (96, 64)).save("photos/9.jpg")
    edit("photos/votes.csv", "\n0.jpg", "\n9.jpg,train,1,1,1,1,1\n0.jpg")
    for line in (
        f"{BUILD} --views resized",
        f"{BUILD} --set invert.white=1",
        "pipeline run-stage invert --shards shards",
        "pipeline run-stage resize --shards shards --set resize.size=64",
    ):
        assert "--plugin my_stages" in invoke(line, ok=False)
    assert contents(Path("shards")) == before and not Path("imported").exists()
    np.testing.assert_array_equal(read("inverted"), inverted)

    shutil.rmtree("shards/invert")  # As the error offers.
    invoke(f"{BUILD} --views resized")
    with pytest.raises(FovealError, match="has not been built") as error:
        read("inverted")
    invoke(str(error.value).partition("Run: ")[2])
    np.testing.assert_array_equal(read("inverted"), 255 - read("resized"))


def test_an_edited_stage_is_redone_when_its_code_version_views_or_parameters_change():
    invoke(WITH_STAGE)
    edit("my_stages.py", "= 255", "= 100")
    assert "Building invert" in invoke(WITH_STAGE)
    np.testing.assert_array_equal(read("inverted"), 255 - read("resized"))  # As the store had it.
    edit("my_stages.py", "    white: int", "    version = 2\n    white: int")
    assert "Building invert" in invoke(WITH_STAGE)
    edit("my_stages.py", "white: int", "white")
    assert "Building invert" in invoke(WITH_STAGE)
    edit("my_stages.py", '"inverted"', '"negative"')
    invoke("pipeline run-stage my_stages:Invert --shards shards")
    assert read("negative").max() == 100


def test_stages_run_after_those_that_they_read_in_whatever_order_they_are_written():
    source = Path("my_stages.py").read_text()
    later = source.replace("Invert", "TwiceOver").replace('"inverted"', '"twice"')
    Path("my_stages.py").write_text(later.replace('"resized"', '"inverted"') + source)
    invoke(f"{BUILD} --views twice --plugin my_stages --set twice-over.white=255")
    np.testing.assert_array_equal(read("twice"), read("resized"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(Stage)", "", "my_stages:Invert is not a stage"),
        ("__call__", "run", "Give it these methods: __call__"),
        ('("inverted",)', '"inverted"', "needs a tuple"),
        ('"inverted"', '"score"', "cannot name a view 'score'"),
        ('"inverted"', '"padded"', "pad and invert both write padded"),
        ('("resized",)', '("resised",)', "did you mean resized"),
        ('("resized",)', '("inverted",)', "wait for their own views: invert"),
        ("int = 255", "bool = True", "white of my_stages:Invert needs a default"),
        ("    white", "    specs = ((3,),)\n    white", "one ViewSpec for each view"),
        ("return [", "return [0, ", "must return a list with a tensor for each view"),
        (".clamp(", "[:1].clamp(", "a row for each photo"),
        ("max=", "most=", r"Stage invert failed at line \d+ of .*my_stages.py. TypeError"),
        ("import dataclass", "import dataclas", r"failed at line 2 of .*my_stages.py. ImportError"),
        ("class Invert", "class Invert!", r"SyntaxError: .*my_stages.py, line 8"),
        ("from dataclasses", "raise SystemExit(0)\nfrom dataclasses", "SystemExit"),
    ],
)
def test_a_wrong_stage_is_refused_in_one_line(old, new, message):
    invoke(f"{BUILD} --views resized")
    edit("my_stages.py", old, new)
    assert re.search(message, invoke("pipeline run-stage my_stages:Invert --shards shards", False))
    assert not contents(Path("shards"), "invert/*.tar")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("my_model:MeanColour", "no module my_model in"),
        ("nowhere/my_models.py:MeanColour", "no file nowhere/my_models.py"),
        ("my-models:MeanColour", "not an import path"),
        ("my_models:", "not an import path"),
        ("my_models:Tiny", "my_models has no Tiny"),
        ("my_models:Phase", "is not a model. Subclass foveal.train.models.base.Model"),
        ("my_models:Model", "Give it these methods: encode"),
        ("my_flat:MeanColour", "needs a tuple for each column"),
        ("my_headless:MeanColour", "needs a `head`"),
        ("my_maps:MeanColour", "For N=2 it gave (2, 224, 3)"),
        ("my_wide:MeanColour", "must take the 3 features"),
        ("my_scalar:MeanColour", "(2, 5), not (2, 1)"),
        ("my_softmax:MeanColour", "leave out its softmax"),
        ("my_bytes:MeanColour", "my_bytes.py. RuntimeError: mean()"),
        ("my_typo:MeanColour", "my_typo.py. NameError"),
        ("my_shadow:MeanColour", "has a module `features`"),
        ("my_rmsprop:MeanColour", "Unknown optimizer 'rmsprop'"),
        ("my_ridge:MeanColour", "Unknown optimizer 'ridge'"),
        ("json:MeanColour", "json.py has the name of another module"),
        ("MeanColour", "give module:Name"),
    ],
)
def test_a_wrong_model_is_refused_before_anything_is_written(store, model, message):
    for module, change in {
        "json": ("", ""),
        "my_flat": ('(("resized",),)', '("resized",)'),
        "my_headless": ("self.head", "self.top"),
        "my_maps": ("(1, 2)", "1"),
        "my_wide": ("Linear(3", "Linear(4"),
        "my_scalar": ("3, outputs", "3, 1"),
        "my_softmax": ("nn.Linear(3, outputs)", "nn.Sequential(nn.Linear(3, 5), nn.Softmax(1))"),
        "my_bytes": (".float()", ""),
        "my_typo": ("3, outputs", "3, output"),
        "my_shadow": ("self.head =", "self.features = self.head ="),
        "my_rmsprop": ("adamw", "rmsprop"),
        "my_ridge": ("adamw", "ridge"),
    }.items():
        edit(shutil.copy("my_models.py", f"{module}.py"), *change)
    line = f"train run --shards {store.folder} --out run --model {model}"
    assert message in invoke(line, ok=False) and not Path("run").exists()


def test_a_worker_whose_code_is_missing_or_differs_says_so():
    with as_a_new_process():
        task = plugins.dumps(
            plugins.find("loss", plugins.supply("my_losses:total_variation"), None)
        )
    edit("my_losses.py", "/ 2", "/ 3")
    with as_a_new_process(), pytest.raises(FovealError, match="another version of my_losses"):
        pickle.loads(task)
    Path("my_losses.py").unlink()
    with as_a_new_process(), pytest.raises(FovealError, match="On a worker: There is no module"):
        pickle.loads(task)


@pytest.mark.slow
def test_a_remote_worker_finds_the_files_and_reloads_them_after_an_edit(tmp_path):
    invoke(f"{BUILD} --views resized")
    Path("my_helper.py").write_text("DIVISOR = 1\n")
    edit("my_stages.py", "        return", "        from my_helper import DIVISOR\n        return")
    edit("my_stages.py", "self.white)]", "self.white) // DIVISOR]")
    with ExitStack() as stack:
        cluster = Cluster(tmp_path / "cluster", stack)
        cluster.add_worker()
        remote = f"--shards shards --device cpu --scheduler {cluster.address}"
        run(*f"pipeline run-stage my_stages:Invert {remote}".split())
        np.testing.assert_array_equal(read("inverted"), 255 - read("resized"))

        edit("my_helper.py", "1", "10")
        run(*f"pipeline run-stage my_stages:Invert {remote} --set invert.white=200".split())
        np.testing.assert_array_equal(read("inverted"), 200 - read("resized").clip(max=200) // 10)
        features = run(*f"foveal features --model my_models:MeanColour {remote}".split()).stdout
    assert any(Path(features.split()[-1].rstrip(".")).glob("*.safetensors"))


def test_features_are_computed_anew_for_another_tap_and_for_rebuilt_views_of_an_edited_stage():
    edit("my_models.py", '"resized"', '"inverted"')
    edit("my_models.py", "    columns", '    options = ("tap",)\n    columns')
    build, folders = f"{WITH_STAGE} --set resize.size=64", Path("shards/features")
    train = f"{TRAIN} --model my_models:MeanColour --overwrite"
    invoke(build)
    for tap in 1, 2, 2:
        invoke(f"{train} --tap {tap}")
        assert len(list(folders.iterdir())) == tap
    edit("my_stages.py", "self.white - ", "")
    shutil.rmtree("shards/invert")
    invoke(build)
    invoke(f"{train} --tap 2")
    assert len(list(folders.iterdir())) == 3


def test_a_run_notices_an_edit_of_a_loss_that_is_an_object(store):
    def digests():
        with as_a_new_process():
            settings = Settings(
                plugins.supply("my_models:MeanColour"), loss=plugins.supply("my_huber:loss")
            )
            return RunPlan.create(store, settings, "cpu").card.own_code

    Path("my_huber.py").write_text("from torch import nn\nloss = nn.HuberLoss(delta=1)")
    before = digests()
    assert digests() == before
    edit("my_huber.py", "delta=1", "delta=2")
    assert digests() != before


def accept(error, file):
    """Add the comment that the error offers for a harmless edit."""
    Path(file).write_text(Path(file).read_text() + re.search("`(# foveal.*?)`", error)[1] + "\n")


def scores(line="foveal score run photos --plugin my_models --plugin my_stages"):
    invoke(f"{line} --out scores.json --overwrite")
    return [row["score"] for row in json.loads(Path("scores.json").read_text())]


def test_an_edit_of_a_helper_stops_a_run_and_drops_its_features_unless_it_is_accepted():
    invoke(f"{BUILD} --views resized")
    Path("my_helper.py").write_text("WHITE = 255\n")
    edit(
        "my_models.py",
        "        return im",
        "        from my_helper import WHITE\n        return im",
    )
    edit("my_models.py", "/ 255", "/ WHITE")
    train = f"{TRAIN} --model my_models:MeanColour"
    evaluate, before = invoke(train).partition("Next: ")[2], scores()

    edit("my_helper.py", "255", "250 + 5")
    for line in train, evaluate, "foveal score run photos --plugin my_models":
        error = invoke(line, ok=False)
        assert "edited" in error
    accept(error, "my_models.py")
    assert "already finished" in invoke(train) and scores() == before
    invoke(f"{train} --out same --plugin my_stages")
    assert len(list(Path("shards/features").iterdir())) == 1

    edit("my_helper.py", "250", "1")
    assert "edited" in invoke(evaluate, ok=False)
    invoke(f"{train} --overwrite")
    assert len(list(Path("shards/features").iterdir())) == 2


def test_an_edited_stage_has_stale_views_and_stops_earlier_runs():
    edit("my_models.py", '"resized"', '"inverted"')
    invoke(WITH_STAGE)
    train = f"{TRAIN} --model my_models:MeanColour"
    evaluate, before = invoke(train).partition("Next: ")[2], scores()
    score = "foveal score run photos --plugin my_models --plugin my_stages"

    edit("my_stages.py", "[self.white - ", "[0 + self.white - ")
    assert "stale" in invoke("pipeline status --shards shards --plugin my_stages")
    assert "is stale" in invoke(f"{train} --out other --plugin my_stages", ok=False)
    accept(invoke(score, ok=False), "my_stages.py")
    assert "up to date" in invoke(WITH_STAGE) and scores() == before

    edit("my_stages.py", "[0 + self.white - ", "[")
    assert "Building invert" in invoke(WITH_STAGE) and "up to date" in invoke(WITH_STAGE)
    np.testing.assert_array_equal(read("inverted"), read("resized"))
    for line in score, evaluate, train:
        assert "The stage invert has other code" in invoke(line, ok=False)
    accept(invoke(f"{evaluate} --plugin my_stages", ok=False), "my_stages.py")
    invoke(f"{evaluate} --plugin my_stages")


def test_a_store_and_a_run_from_before_identities_raise_no_false_alarm():
    edit("my_models.py", '"resized"', '"inverted"')
    invoke(WITH_STAGE)
    train = f"{TRAIN} --model my_models:MeanColour"
    evaluate, before = invoke(train).partition("Next: ")[2], scores()
    # As the first release of format 2 wrote them.
    manifest = Path("shards/manifest.json")
    manifest.write_text(re.sub(r', "code": "\w*", "edits": 0', "", manifest.read_text()))
    assert (
        open_shards("shards").shards[0].receipt("invert").recipe
        == "6ceafcb411d1504c9c4f62afc3b3c034"
    )
    checkpoint = Checkpoint.load("run")
    own_code = {"my_models:MeanColour": "6b2fe9d95e5557ee3771309feac5e232"}
    card = replace(checkpoint.card, own_code=own_code, stage_code={})
    replace(checkpoint, card=card).save(Path("run/best.pt"))
    write_summary(Path("run"), card, read_summary(Path("run"))[1])

    invoke(evaluate)
    assert "already finished" in invoke(train) and scores() == before
    assert "up to date" in invoke(WITH_STAGE)
    edit("my_models.py", "/ 255", "/ 255.0")
    accept(invoke(evaluate, ok=False), "my_models.py")
    invoke(evaluate)
    edit("my_stages.py", "self.white - ", "")
    assert "Building invert" in invoke(WITH_STAGE)


def test_a_resumed_score_keeps_no_row_of_other_code(monkeypatch):
    edit("my_models.py", '"resized"', '"inverted"')
    invoke(WITH_STAGE)
    invoke(f"{TRAIN} --model my_models:MeanColour")
    checkpoint, before = Checkpoint.load("run"), scores()
    # An earlier run records no stage's code, so nothing stops it.
    replace(checkpoint, card=replace(checkpoint.card, stage_code={})).save(Path("run/best.pt"))
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="Stopped"):
        patch.setattr(Journal, "outcomes", Mock(side_effect=KeyboardInterrupt))
        scores()
    assert any(Path().glob(".*progress"))
    edit("my_stages.py", "self.white - ", "")
    assert scores() == scores() != before


def test_each_precision_has_its_own_features(monkeypatch):
    invoke(f"{BUILD} --views resized")
    for is_fast in False, True:
        monkeypatch.setattr(
            "foveal.train.models.base.has_fast_bfloat16", Mock(return_value=is_fast)
        )
        invoke(f"{TRAIN} --model my_models:MeanColour")
        invoke("train evaluate run --shards shards --plugin my_models --device cpu")
    files = Path("shards/features").glob("*/*.safetensors")
    assert {file.parent.name.split("-", 2)[2] for file in files} == {"fp32", "bfloat16-cpu"}


def test_a_build_leaves_the_features_that_a_training_is_writing(monkeypatch):
    def save_during_a_build(*arguments):
        with lock_folder(Path("shards")):
            return save(*arguments)

    invoke(f"{BUILD} --views resized")
    monkeypatch.setattr("foveal.train.data.feature_cache.save", save_during_a_build)
    invoke(f"{TRAIN} --model my_models:MeanColour")


@pytest.mark.parametrize(("outer", "inner"), [("run", "run/shards"), ("shards", "shards/run")])
def test_a_lock_removes_only_abandoned_partial_files(outer, inner):
    with lock_folder(Path(inner)), atomic_write(Path(inner, "file")):
        abandoned = [Path(outer, f".a{suffix}") for suffix in (PARTIAL_SUFFIX, SHARED_SUFFIX)]
        for file in abandoned:
            file.touch()
            os.utime(file, (0, 0))
        with lock_folder(Path(outer)):
            assert not any(map(Path.exists, abandoned))
    assert Path(inner, "file").exists()
