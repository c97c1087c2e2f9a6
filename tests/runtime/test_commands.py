import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from foveal.pipeline.cli import main as pipeline
from foveal.tools.cli import main as foveal
from foveal.train.cli import main as train
from tests.samples import BIN, rated_folder


def test_help_imports_no_torch():
    script = """
import sys
from click.testing import CliRunner
import foveal.pipeline.cli, foveal.tools.cli, foveal.train.cli
for group in foveal.pipeline.cli.main, foveal.tools.cli.main, foveal.train.cli.main:
    for words in [[], *([name] for name in group.commands)]:
        assert "Usage" in CliRunner().invoke(group, [*words, "--help"]).stdout
assert not {"torch", "numpy", "distributed"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


BUILD = "build-shards --dataset folder --root photos --out new"


@pytest.mark.parametrize(
    ("group", "words", "message"),
    [
        (pipeline, "build-shards --dataset ava", "no folder data/ava"),
        (pipeline, "build-shards --dataset flickr", "'flickr' is not one of"),
        (pipeline, f"{BUILD} --labels none.csv", "no file none.csv"),
        (pipeline, f"{BUILD} --views enhanched", "did you mean enhanced"),
        (pipeline, f"{BUILD} --set interest.layer=layer9", "Unknown interest.layer 'layer9'"),
        (pipeline, f"{BUILD} --set interest.depth=3", "Unknown interest parameter 'depth'"),
        (pipeline, f"{BUILD} --set intrest.layer=layer4", "did you mean interest"),
        (pipeline, f"{BUILD} --set interest.weights=../x", "not the name of timm weights"),
        (pipeline, f"{BUILD} --set resize.side=3", "did you mean size"),
        (pipeline, f"{BUILD} --set resize.size=8", "resize.size must be 64 to 1024"),
        (pipeline, f"{BUILD} --set pad.size=1000", "ingest.working_size=1000"),
        (pipeline, f"{BUILD} --set enhance.neighbours=many", "must be a whole number"),
        (pipeline, f"{BUILD} --set enhance.brightness=nan", "finite"),
        (pipeline, f"{BUILD} --set layer4", "stage.field=value"),
        (pipeline, f"{BUILD} --device tpu", "Unknown device 'tpu'"),
        (pipeline, f"{BUILD} --device cuda:99", "cuda:99 is not here"),
        (pipeline, f"{BUILD} --out photos", "already holds other files"),
        (pipeline, f"{BUILD} --out photos/0.jpg", "is a file"),
        (pipeline, "run-stage enhance --shards photos", "has no manifest.json"),
        (pipeline, "status --shards new", "does not exist"),
        (train, "run --shards new", "does not exist"),
        (train, "run --shards new --epochs 0", "--epochs"),
        (train, "run --shards new --lr nan", "not finite"),
        (foveal, "reproduce --shards new --seeds 0,x", "'x' is not a valid"),
        (foveal, "score new photos", "no checkpoint at new"),
        (foveal, "export photos/0.jpg", "not a Foveal checkpoint"),
        (foveal, "score new photos --out photos/votes.csv", "exists"),
        (foveal, "preview", "either --shards or some photos"),
        (foveal, "demo --out photos", "already holds other files"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(tmp_path, monkeypatch, group, words, message):
    monkeypatch.chdir(tmp_path)
    rated_folder(tmp_path / "photos", 2, (32, 32))
    before = set(tmp_path.rglob("*"))
    result = CliRunner().invoke(group, words.split(), catch_exceptions=False)
    assert result.exit_code != 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ") and message in line
    assert result.stdout == ""
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pipeline bu", "build-shards"),
        ("train run --sh", "--shards"),
        ("foveal sc", "score"),
        ("pipeline run-stage en", "enhance"),
    ],
)
def test_bash_completes_every_command(typed, offered):
    script = f"""
    eval "$(foveal completion bash)"
    COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
    read -r _ _ _ _ function _ < <(complete -p $COMP_WORDS)
    $function $COMP_WORDS; echo "${{COMPREPLY[@]}}"
    """
    path = {"PATH": f"{BIN}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=os.environ | path, capture_output=True)
    assert done.stdout.decode().split() == [offered]
