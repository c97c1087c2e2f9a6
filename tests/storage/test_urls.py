import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from foveal.pipeline.cli import main as pipeline
from foveal.pipeline.photos.listing import list_objects, walk
from foveal.runtime.storage import Url, locate
from foveal.train.cli import main as train

BUILD = "build-shards --dataset folder"


def test_a_url_is_told_from_a_path():
    for given in "s3://bucket/a b#c", "S3://bucket/a b#c/", Path("s3://bucket/a b#c"):
        assert locate(given) == Url("bucket/a b#c")
    assert locate("s3/x") == Path("s3/x")
    assert locate("file:///data/x") == Path("/data/x")


@pytest.mark.parametrize(
    ("group", "words", "message"),
    [
        (pipeline, f"{BUILD} --out s3://bucket/store", "needs a file system"),
        (pipeline, "run-stage resize --shards s3://bucket/store", "needs a file system"),
        (train, "run --shards store --out s3://bucket/run", "needs a file system"),
        (pipeline, f"{BUILD} --root s3://key:hunter2@bucket/photos", "no credentials"),
        (pipeline, f"{BUILD} --out s3://key:a/hunter2@bucket", "no credentials"),
        (train, "run --shards s3://bucket/store?Signature=hunter2", "no credentials"),
        (pipeline, "status --shards s3://", "s3://BUCKET/PATH"),
        (pipeline, "status --shards ftp://me:hunter2@127.0.0.1/store", "no URL but s3://"),
        (pipeline, "status --shards store s3://key:hunter2@bucket", "extra argument"),
    ],
)
def test_a_wrong_url_gives_one_line_with_no_secret(
    tmp_path, monkeypatch, gateway, group, words, message
):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(group, words.split(), catch_exceptions=False)
    (line,) = result.stderr.splitlines()
    assert result.exit_code != 0 and message in line and "hunter2" not in line
    assert not list(tmp_path.iterdir()) and not gateway.requests


def test_a_missing_extra_is_named():
    script = (
        "import sys; sys.modules['s3fs'] = None; from foveal.pipeline.cli import main;"
        "main(['status', '--shards', 's3://bucket/store'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert line.endswith("pip install 'foveal[s3]'")


def test_a_bucket_is_listed_as_a_folder_is(tmp_path):
    kept = ["z.jpg", "run.json", "best.pt", "a/b/c.jpg", "a/d.jpg", "a-b/e.jpg", "a-b/a/f.jpg"]
    hidden = [".x.jpg", "a/.git/y.jpg", "__MACOSX/z.jpg", "r/run.json", "r/best.pt", "r/s/t.png"]
    for name in kept + hidden:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(list_objects(kept + hidden).items()) == list(walk(tmp_path))
