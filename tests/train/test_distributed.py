"""Real torchrun, with two CPU processes on the loopback interface."""

import csv
import json
import os
import re
import shutil
import socket
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from foveal.pipeline.building.build import build_shards
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.errors import FovealError
from foveal.runtime.files import lock_folder
from foveal.shards import open_shards
from foveal.train import distributed
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.evaluation.predictions import predict
from foveal.train.evaluation.statistics import evaluate
from foveal.train.runs.launch import train
from foveal.train.runs.plan import RunPlan
from foveal.train.settings import Settings, option_name
from tests.own_code import as_a_new_process
from tests.samples import BIN, SPLITS, kill, rated_folder, started, wait_until
from tests.train import toy

pytestmark = pytest.mark.slow

ONE_MACHINE = "--standalone", "--nproc-per-node=2"
MODULE = "-m", "foveal.train"
SPY = Path(__file__).with_name("spy.py")
# Of 21 training photos, batches of 5 split unevenly, and the last leaves rank 1 with none.
# Unlike Adam, SGD shows a gradient of the wrong size.
ALEXNET = Settings(
    "single-column", backbone="alexnet", epochs=2, batch_size=5, optimizer="sgd", lr=1e-5
)
DINOV2 = replace(ALEXNET, model="dinov2", backbone=None, epochs=1, head_lr=1e-3, lr=1e-4)


def launched(*words, machines=ONE_MACHINE):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = *machines, "--local-addr=127.0.0.1"
    return started("torchrun", *options, *words, "--device=cpu", env=environment)


def output_of(process, ok=True):
    results, messages = process.communicate(timeout=300)
    assert (process.returncode == 0) == ok, messages
    # torchrun adds a traceback of its own to a failure. A rank's is marked with its number.
    assert "[rank" not in messages and not re.search(r"\wWarning:", messages), messages
    return results, messages


def torchrun(*words, ok=True):
    with launched(*words) as process:
        return output_of(process, ok)


def run_words(store, settings, folder):
    chosen = {k: v for k, v in vars(settings).items() if v != getattr(Settings, k)}
    options = (f"{option_name(k)}={v}" for k, v in chosen.items())
    return "run", "--shards", store.folder, "--out", folder, *options


def errors_in(messages):
    return [line for line in messages.splitlines() if line.startswith("Error: ")]


def reads_in(folder):
    return [list(map(int, (folder / f"reads-{rank}").read_text().split())) for rank in range(2)]


def rows_of(store, split):
    return [row for row, its in enumerate(store.reader([]).labels.splits) if its == split]


def last_of(folder):
    return Checkpoint.load(folder / "last.pt")


def distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm()


def assert_agree(actual, expected, start):
    """They differ by a sliver of the way that they have come from `start`."""
    actual, expected = last_of(actual), last_of(expected)
    assert distance(actual.weights, expected.weights) < 0.03 * distance(expected.weights, start)
    for a, b in zip(actual.train_state().epochs, expected.train_state().epochs, strict=True):
        assert a.step == b.step
        assert (a.train_loss, a.val_loss) == pytest.approx((b.train_loss, b.val_loss), rel=5e-3)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """35 photos, in shards of different sizes."""
    folder = tmp_path_factory.mktemp("uneven")
    source = rated_folder(folder / "photos", 35, (96, 64), SPLITS)
    views = ["resized", "padded", "center", "crop0", "crop1", "crop2"]
    store = build_shards(source, folder / "shards", views=views, compute=Compute("cpu"))
    assert len({tar.stat().st_size for tar in store.folder.glob("resize/*.tar")}) > 1
    return store


@pytest.fixture(scope="module")
def by_one(uneven, tmp_path_factory):
    @cache
    def folder_of(settings):
        train(uneven, settings, folder := tmp_path_factory.mktemp("one"), device="cpu")
        return folder

    return folder_of


@pytest.fixture(scope="module")
def by_two(uneven, tmp_path_factory):
    """Gives a run's folder, each rank's reads, and the output."""

    @cache
    def outcome_of(settings):
        folder = tmp_path_factory.mktemp("two")
        output = torchrun(SPY, folder, *run_words(uneven, settings, folder / "run"))
        return folder / "run", reads_in(folder), output

    return outcome_of


@pytest.fixture(scope="module")
def first_weights(uneven):
    return RunPlan.create(uneven, ALEXNET, "cpu").model.state_dict()


def test_each_photo_is_read_by_one_rank_in_each_epoch(uneven, by_two):
    everyone = rows_of(uneven, "train")
    _, reads, _ = by_two(ALEXNET)
    first, second = ([row for row in rows if row in everyone] for rows in reads)
    assert sorted(first[:13] + second[:8]) == sorted(first[13:] + second[8:]) == everyone


def test_two_ranks_learn_what_one_does_and_one_of_them_reports(by_one, by_two, first_weights):
    folder, _, (results, messages) = by_two(ALEXNET)
    assert_agree(folder, by_one(ALEXNET), first_weights)
    assert results.count("The run is in") == messages.count("epoch 2/2: train/loss") == 1
    assert len(list(folder.glob("tensorboard/*"))) == 1


def test_frozen_features_are_computed_once_and_calibrate_as_in_one_process(uneven, by_one, by_two):
    folder, reads, _ = by_two(DINOV2)
    # Once for the cache, and once to fine-tune or to validate that.
    assert Counter(reads[0] + reads[1]) == dict.fromkeys(
        rows_of(uneven, "train") + rows_of(uneven, "val"), 2
    )
    assert reads[0][:16] + reads[1][:12] == sorted(set(reads[0] + reads[1]))  # A batch each.
    alone = last_of(by_one(DINOV2))
    whitening = last_of(folder).weights["whiten.std"]
    torch.testing.assert_close(whitening, alone.weights["whiten.std"], rtol=0.01, atol=0)
    start = alone.model(torch.device("cpu"))
    start.init_output_layer(torch.tensor(alone.card.mean_target))
    assert_agree(folder, by_one(DINOV2), start.state_dict())
    assert not list(folder.glob("*partial"))


@as_a_new_process()
def test_two_ranks_draw_the_variants_and_rank_the_pairs_that_one_does(uneven, by_one, tmp_path):
    settings = Settings(f"{toy.__name__}:TwoPhases", batch_size=5, loss="rank", optimizer="sgd")
    words = run_words(uneven, settings, tmp_path)
    torchrun(*MODULE, *words, "--augment=flip,crop", f"--plugin={toy.__name__}")
    alone = by_one(replace(settings, augment=("flip", "crop")))
    torch.testing.assert_close(last_of(tmp_path).weights, last_of(alone).weights, atol=1e-4, rtol=0)


def test_a_chain_of_parents_trains_as_in_one_process(by_one, by_two):
    double = replace(ALEXNET, model="double-column", epochs=1, max_steps=2, head_lr=0.01)
    folder, _, _ = by_two(double)
    alone = last_of(by_one(double))
    start = alone.model(torch.device("cpu"))
    start.init_output_layer(torch.tensor([0.5, 0.5]))
    assert_agree(folder, by_one(double), start.state_dict())


@as_a_new_process()
def test_evaluation_counts_each_photo_once(uneven, by_one, tmp_path):
    folder = by_one(Settings(f"{toy.__name__}:Frozen", batch_size=5))
    words = "evaluate", folder, "--shards", uneven.folder, "--split=all", "--json"
    words += (f"--plugin={toy.__name__}",)
    results, _ = torchrun("--no-python", BIN / "train", *words, "--predictions", tmp_path / "p.csv")
    alone = predict(folder, uneven, ["all"], "cpu")
    with (tmp_path / "p.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == alone.labels.ids
    predicted = [float(row["predicted"]) for row in rows]
    np.testing.assert_allclose(predicted, alone.outcomes.predicted, atol=1e-3)
    result = json.loads(results)
    assert (result["n"], result["mae"]) == (35, pytest.approx(evaluate(alone)["mae"], abs=1e-3))


def test_a_killed_run_resumes_with_two_processes_or_one(uneven, by_two, first_weights, tmp_path):
    whole, folder = by_two(ALEXNET)[0], tmp_path / "run"
    words = *MODULE, *run_words(uneven, ALEXNET, folder)
    with launched(*words, "--save-every=0") as process:
        wait_until((folder / "last.pt").exists, process)
        kill(process)
    assert 0 < last_of(folder).train_state().step < 5
    alone = shutil.copytree(folder, tmp_path / "alone")

    assert "Resuming" in torchrun(*words)[1]
    assert last_of(folder).digest() == last_of(whole).digest()
    train(uneven, ALEXNET, alone, device="cpu")
    for resumed in folder, alone:
        assert_agree(resumed, whole, first_weights)


def test_a_locked_folder_ends_every_rank_with_one_line(uneven, tmp_path):
    with lock_folder(tmp_path):
        _, messages = torchrun(*MODULE, *run_words(uneven, ALEXNET, tmp_path), ok=False)
    (error,) = errors_in(messages)
    assert "Another Foveal command is writing" in error


def test_a_damaged_tar_on_one_machine_ends_the_other_too(uneven, tmp_path):
    damaged = open_shards(shutil.copytree(uneven.folder, tmp_path / "shards"))
    for tar in damaged.folder.glob("resize/*.tar"):
        tar.write_bytes(bytes(tar.stat().st_size))
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    with ExitStack() as stack:
        machines = []
        for node, store in enumerate([uneven, damaged]):
            words = *MODULE, *run_words(store, ALEXNET, tmp_path / "run")
            machine = launched(*words, machines=(*meeting, f"--node-rank={node}"))
            machines.append(stack.enter_context(machine))
        sound, (error,) = (errors_in(output_of(machine, ok=False)[1]) for machine in machines)
    assert "is damaged" in error and not sound


def test_each_rank_takes_its_own_gpu_and_none_share_one(monkeypatch):
    gpus = [torch.device("cuda", index) for index in range(2)]
    devices = {"auto": gpus, "cuda:1": gpus[1:]}
    monkeypatch.setattr(distributed, "find_devices", devices.get)
    monkeypatch.setattr(distributed, "is_distributed", lambda: True)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert distributed.rank_device("auto") == gpus[1]
    with pytest.raises(FovealError, match=r"2 processes.*1 GPU\b.*--nproc-per-node"):
        distributed.rank_device("cuda:1")


def test_divergence_is_reported_once_and_only_a_finished_run_replaces_another(
    uneven, by_one, tmp_path
):
    folder = shutil.copytree(by_one(ALEXNET), tmp_path / "run")
    old = Checkpoint.load(folder).digest()
    wild = run_words(uneven, replace(ALEXNET, lr=1e20), folder)
    (error,) = errors_in(torchrun(*MODULE, *wild, "--overwrite", ok=False)[1])
    assert "too high a learning rate" in error
    assert Checkpoint.load(folder).digest() == old
    torchrun(*MODULE, *run_words(uneven, replace(ALEXNET, max_steps=1), folder), "--overwrite")
    assert last_of(folder).card.settings.max_steps == 1 and not list(folder.glob(".replacement*"))
