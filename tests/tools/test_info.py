import json
import shutil
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from foveal.shards.recipe import CLASS
from foveal.tools import cli
from foveal.train.builtin import EARLIER, terms_of
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.checkpoint import Checkpoint, read_summary


def info(*words, ok=True):
    result = CliRunner().invoke(cli.main, ["info", *map(str, words)], catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.stderr
    return json.loads(result.stdout) if "--json" in words else result.output


@pytest.mark.slow
def test_a_lone_checkpoint_tells_its_data_and_its_best_epochs_figures(trained, tmp_path):
    _, state = read_summary(run := trained("dinov2"))
    best, file = state.epochs[state.best], shutil.copy(run / "best.pt", tmp_path / "sent.pt")
    about = info(file, "--json")
    assert (about["model"], about["photos"]) == ("dinov2", {"train": 12, "val": 4, "test": 4})
    assert (about["validation"], about["epoch"]["step"]) == (best.val, best.step)
    assert about["needs_code"] == [] and info(run, "--json")["finished"] is True
    for fact in "votes from 1 to 5", "12 train, 4 val", f"{best.val['rmse']:.3f}":
        assert fact in info(file)


@pytest.mark.slow
def test_a_checkpoint_with_no_figures_takes_them_only_from_its_own_run(trained, tmp_path):
    _, state = read_summary(run := trained("dinov2"))
    content = torch.load(run / "best.pt")
    torch.save(content | {"resume": None}, tmp_path / "best.pt")
    assert "records no figures" in info(tmp_path)
    shutil.copy(run / "run.json", tmp_path)
    assert info(tmp_path, "--json")["validation"] == state.epochs[state.best].val
    content["card"]["data_digest"] = "another run's"
    torch.save(content | {"resume": None}, tmp_path / "best.pt")
    assert info(tmp_path, "--json")["validation"] is None


def test_it_names_the_code_and_the_terms_that_a_checkpoint_needs(tmp_path):
    start = load_builtin("beauty")
    card = replace(
        start.card,
        settings=replace(start.card.settings, model="absent:Model", init=start.digest()),
        schedule={"absent:Model": start.card.schedule["siglip"]},
        recipe=start.card.recipe | {"own": {CLASS: "absent:Stage"}},
        dataset="\x1b[2J",
    )
    Checkpoint(card, {}, {}, [], []).save(file := tmp_path / "own.pt")
    about = info(file, "--json")
    assert about["needs_code"] == ["absent:Model", "absent:Stage"]
    assert (about["init"], about["terms"]) == ("beauty", terms_of("beauty"))
    assert "--plugin absent" in (text := info(file)) and "\x1b" not in text


def test_built_in_models_go_by_name():
    heads = info("--json")["heads"]
    assert all(0.8 < heads[name]["cross_validation"]["srcc"] < 1 for name in ("beauty", "quality"))
    assert "1,160 photos" in info("quality") and "research" not in info()


@pytest.mark.parametrize(("digest", "name"), EARLIER.items())
def test_a_run_keeps_the_terms_of_an_earlier_start(tmp_path, digest, name):
    card = load_builtin("beauty").card
    card = replace(card, settings=replace(card.settings, init=digest))
    Checkpoint(card, {}, {}, [], []).save(file := tmp_path / "own.pt")
    assert f"{name} of Foveal 0.2.0" in (text := info(file))
    assert ("research only" in text) == (name != "quality")


def test_what_is_no_checkpoint_is_refused(tmp_path):
    (tmp_path / "notes.pt").write_text("words")
    assert "not a Foveal checkpoint" in info(tmp_path / "notes.pt", ok=False)
    assert "no checkpoint" in info(tmp_path, ok=False)
