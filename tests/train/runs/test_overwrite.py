import itertools
import os
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest

from foveal.runtime.errors import FovealError
from foveal.runtime.run_files import REPLACEMENT
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.state import TrainState
from foveal.train.runs.directory import accept_replacement, complete_swap
from foveal.train.runs.launch import train
from foveal.train.settings import Settings
from tests.samples import call, contents, kill, started, wait_until

pytestmark = pytest.mark.slow

CHAIN = "single-column", "double-column"
SINGLE = Settings("single-column", backbone="alexnet", batch_size=4, max_steps=1)
DOUBLE = replace(SINGLE, model="double-column")


@pytest.fixture
def folder(trained, tmp_path):
    folder = shutil.copytree(trained("single-column"), tmp_path / "run")
    for name in "notes.txt", "tensorboard/notes.txt", "dinov2/best.pt", "dinov2/run.json":
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    return folder


def users_files(folder):
    return [file for file in folder.rglob("*") if file.is_file() and file.stat().st_size == 4]


def test_the_old_run_outlives_divergence_and_an_interrupted_chain(
    store, trained, folder, monkeypatch, capsys
):
    before = contents(folder)
    with pytest.raises(FovealError, match="too high a learning rate"):
        train(store, replace(SINGLE, lr=1e20, optimizer="sgd", max_steps=3), folder, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "foveal.train.engine.trainer.cached_features", Mock(side_effect=KeyboardInterrupt)
        )
        train(store, DOUBLE, folder, device="cpu", overwrite=True)
    assert before.items() < contents(folder).items()

    train(store, DOUBLE, folder, device="cpu", overwrite=True)
    assert "single-column is already finished" in capsys.readouterr().err
    for name in ".", "single-column":
        expected = Checkpoint.load(trained("double-column") / name)
        assert Checkpoint.load(folder / name).digest() == expected.digest()
    assert len(users_files(folder)) == 4 and not list(folder.glob(".replacement*"))
    assert not any("tfevents" in name and name in before for name in contents(folder))


def test_a_killed_run_that_replaces_its_own_init_resumes(store, folder):
    before, old = contents(folder), Checkpoint.load(folder).digest()
    words = "train", "run", "--shards", store.folder, "--out", folder, "--init", folder
    words += "--overwrite", "--epochs=1", "--batch-size=1", "--device=cpu"
    with started(*words, "--save-every=0") as process:
        wait_until((folder / REPLACEMENT / "last.pt").exists, process)
        kill(process)
    assert before.items() < contents(folder).items()
    assert "Resuming" in call(*words).stderr
    assert Checkpoint.load(folder).card.settings.init == old


@pytest.mark.parametrize("models", [CHAIN, CHAIN[::-1]])
def test_a_swap_can_stop_at_any_step(trained, tmp_path, monkeypatch, models):
    old, new = map(trained, models)

    def files(folder):
        """Each file's inode, which the hard links below share with its source."""
        found = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
        return {str(file.relative_to(folder)): file.stat().st_ino for file in found}

    for stop in itertools.count():
        folder = shutil.copytree(old, tmp_path / str(stop), copy_function=os.link)
        shutil.copytree(new, folder / REPLACEMENT, copy_function=os.link)
        steps = itertools.count()

        def stopping(function, steps=steps, stop=stop):
            def call(*args, **options):
                if next(steps) == stop:
                    raise KeyboardInterrupt
                return function(*args, **options)

            return call

        try:
            with monkeypatch.context() as patch:
                for name in "replace", "unlink", "rmdir":
                    patch.setattr(os, name, stopping(getattr(os, name)))
                accept_replacement(folder)
        except KeyboardInterrupt:
            is_old = files(folder)["best.pt"] == files(old)["best.pt"]
            assert is_old or files(folder) == files(new)
            assert complete_swap(folder) == is_old
            assert files(folder) == files(new)
        else:
            break
    assert stop > 5 and files(folder) == files(new)


@pytest.mark.parametrize("step", ["accept_replacement", "remove_run"])
def test_the_same_command_finishes_a_swap_without_training(store, folder, monkeypatch, step):
    settings = replace(SINGLE, seed=1)
    module = "launch" if step == "accept_replacement" else "directory"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"foveal.train.runs.{module}.{step}", Mock(side_effect=KeyboardInterrupt))
        train(store, settings, folder, overwrite=True)
    assert Checkpoint.load(folder).card.settings.seed == 0
    monkeypatch.setattr(TrainState, "add_epoch", Mock(side_effect=AssertionError))
    train(store, settings, folder, overwrite=True)
    assert Checkpoint.load(folder).card.settings.seed == 1


def test_predictions_never_replace_the_run_or_the_store(store_copy, folder):
    words = "train", "evaluate", folder, "--shards", store_copy.folder, "--overwrite"
    for file in folder / "best.pt", store_copy.folder / "labels.json":
        before = file.read_bytes()
        assert "would replace the input" in call(*words, "--predictions", file, ok=False).stderr
        assert file.read_bytes() == before
