"""Runs the examples of docs/extending.md as they are written."""

import json
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from foveal.shards import open_shards
from tests.own_code import as_a_new_process, blocks, invoke, write_examples
from tests.samples import run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This process .* multi-threaded")]


@pytest.fixture(autouse=True)
def folder(source, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path)
    shutil.copytree(store.folder, "data/shards")
    shutil.copytree(source.root, "photos")


def losses(name):
    epochs = json.loads(Path("runs", name, "run.json").read_text())["progress"]["epochs"]
    return [epoch["train_loss"] for epoch in epochs]


def test_every_command_works_as_written(capsys):
    outputs = {}
    for line in "".join(blocks("sh")).splitlines():
        program, first, *_ = words = line.split()
        if program == "python":
            with as_a_new_process():
                sys.path.insert(0, str(Path.cwd()))
                runpy.run_path(first, run_name="__main__")
            outputs[first] = capsys.readouterr().out
        elif first == "run-stage":  # The option starts a cluster, whose workers must find the file.
            outputs[first] = run(*words, "--workers-per-gpu=1").stdout
        else:
            outputs[first] = invoke(line)

    assert len(losses("colour")) == 5 and losses("colour")[-1] < losses("colour")[0]
    invoke("train run --shards data/shards --model my_models:MeanColour --out runs/emd")
    assert losses("tv")[0] > losses("emd")[0]  # Total variation is an upper bound on EMD.
    assert "my_models:MeanColour on 20 photos" in outputs["evaluate"]
    [row] = (row for row in outputs["score"].splitlines() if "photos/0.jpg" in row)
    assert f"{float(outputs['my_scores.py']):.2f}" in row
    assert np.isfinite(list(map(float, outputs["my_loop.py"].split()))).sum() == 3
    samples = list(open_shards("data/shards").samples(["resized", "inverted"]))
    assert len(samples) == 20 and any(Path("data/pack").rglob("*.tar"))
    for sample in samples:
        np.testing.assert_array_equal(sample["inverted"], 200 - sample["resized"].clip(max=200))


def test_an_installed_package_needs_no_option(tmp_path, monkeypatch):
    [toml] = blocks("toml")
    site = tmp_path / "site-packages"
    (metadata := site / "my_package-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: my-package\nVersion: 1.0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in tomllib.loads(toml)["project"]["entry-points"].items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in entries.items()), sep="\n", file=file)
    for module in tmp_path.glob("my_*.py"):
        module.rename(site / module.name)
    monkeypatch.syspath_prepend(site)

    build = "pipeline build-shards --dataset folder --root photos --out data/shards --views"
    invoke(f"{build} resized")
    assert "invert" not in open_shards("data/shards").manifest.recipe.stages
    invoke(f"{build} inverted")
    assert "Building invert" in invoke(
        "pipeline run-stage invert --shards data/shards --set invert.white=9"
    )
    invoke("train run --shards data/shards --model mean-colour --loss total-variation --epochs 1")
    assert "0.jpg" in invoke("foveal score runs/mean-colour photos/0.jpg")

    shutil.rmtree(metadata)
    assert "install its package" in invoke("foveal score runs/mean-colour photos/0.jpg", ok=False)
