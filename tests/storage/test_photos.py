import os
import shutil
import socket

import openpyxl
import pytest

from foveal.pipeline.building.build import plan_build
from foveal.pipeline.datasets import DatasetSpec, read_dataset
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import locate
from foveal.shards import open_shards
from foveal.shards.status import status_of
from tests.samples import contents, picture, run, times

pytestmark = pytest.mark.slow


def test_a_build_outlives_a_fault_and_gives_what_a_local_one_gives(
    bucket, gateway, source, store, tmp_path
):
    photos, out = shutil.copytree(source.root, bucket.folder / "photos"), tmp_path / "shards"
    root = f"{bucket.url}/photos"
    build = ["pipeline", "build-shards", "--dataset=folder", "--views=resized", "--device=cpu"]
    build += ["--root", root, "--out", out]

    gateway.fault = lambda request: request.endswith("/7.jpg") and 503
    assert f"Error: Cannot read {root}/7.jpg" in run(*build, ok=False).stderr.splitlines()[-1]
    assert not status_of(open_shards(out)).skipped

    gateway.fault = lambda request: None
    assert "20 stored, 0 skipped" in run(*build).stdout
    assert contents(out, "*.tar").items() < contents(store.folder, "*.tar").items()
    assert len(contents(out, "*.tar")) == 4

    before = times(out)
    gateway.requests.clear()
    os.utime(photos / "3.jpg", (0, 0))  # As when the same photo is uploaded again.
    assert "up to date" in run(*build).stderr
    assert times(out) | {".lock": 0} == before | {".lock": 0}

    # The same size, so that only the ETag tells.
    (photos / "3.jpg").write_bytes((photos / "3.jpg").read_bytes()[::-1])
    plan = plan_build(DatasetSpec("folder", locate(root)), out, ["resized"], {}, None)
    (job,) = plan.jobs
    assert "3.jpg" in job.shard.plan.ids
    assert plan.stage_sizes()["ingest"] > 0
    assert not [request for request in gateway.requests if ".jpg" in request]


def test_odd_names_are_found_and_read(bucket, tmp_path):
    names = ["a b+c.jpg", "what?.jpg", "#1 [x]*.jpg", "été/50%20.jpg", "a::b@2x.jpg"]
    (bucket.folder / "été").mkdir()
    book = openpyxl.Workbook()
    book.active.append(["photo", "score"])
    for number, name in enumerate(names):
        picture(number, (40, 30)).save(bucket.folder / name)
        book.active.append([f"{bucket.url}/{name}" if number == 0 else name, number])
    book.active.append(["gone.jpg", 1])
    book.save(tmp_path / "ratings.xlsx")
    shutil.copy(tmp_path / "ratings.xlsx", bucket.folder)

    root = locate(bucket.url)
    for labels in None, root / "ratings.xlsx", tmp_path / "ratings.xlsx":
        dataset = read_dataset(DatasetSpec("folder", root, [labels] if labels else []))
        assert dataset.files == names
        assert [(skip.id, skip.reason) for skip in dataset.skipped] == [("gone.jpg", "missing")]
        assert not [note for note in dataset.notes if "Matched" in note]
    for name in names:
        _, member = Ingest().for_storing(root / name)
        assert member.content == (bucket.folder / name).read_bytes()


def test_avas_test_list_is_found_beside_its_labels(bucket):
    for name in "photos", "labels":
        (bucket.folder / name).mkdir()
    for number in 11, 12:
        (bucket.folder / f"photos/{number}.jpg").touch()
    (bucket.folder / "labels/AVA.txt").write_text(
        "".join(f"{n} {10 + n} 0 1 2 3 4 5 4 3 2 1 0 0 9\n" for n in (1, 2))
    )
    (bucket.folder / "labels/generic_test.jpgl").write_text("12\n")
    root = locate(bucket.url)
    labels = read_dataset(DatasetSpec("ava", root / "photos", [root / "labels/AVA.txt"])).labels
    assert labels.ids == ["11", "12"]
    assert [split == "test" for split in labels.splits] == [False, True]
    with pytest.raises(FovealError, match=r"no file s3://.*/none\.txt"):
        read_dataset(DatasetSpec("ava", root / "photos", [root / "none.txt"]))
    with pytest.raises(FovealError, match=r"no folder s3://.*/photo\."):
        read_dataset(DatasetSpec("ava", root / "photo"))


@pytest.mark.parametrize("status", [403, 404, 500])
def test_no_fault_of_the_server_is_blamed_on_a_photo(bucket, gateway, status):
    picture(0).save(bucket.folder / "0.jpg")
    gateway.fault = lambda request: status
    with pytest.raises(FovealError, match=r"Cannot read s3://.*/0\.jpg"):
        Ingest().for_storing(locate(bucket.url) / "0.jpg")


@pytest.mark.parametrize(
    "fault", ["signature", "No AWS credentials", "connect", "Invalid endpoint"]
)
def test_no_access_gives_one_line_and_writes_nothing(bucket, monkeypatch, tmp_path, fault):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if fault == "signature":
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        elif fault == "No AWS credentials":
            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        elif fault == "connect":
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        else:
            monkeypatch.setenv("AWS_ENDPOINT_URL", "http://me:hunter2@")
        words = ["build-shards", "--dataset=folder", "--root", bucket.url]
        (line,) = run("pipeline", *words, ok=False, cwd=tmp_path).stderr.splitlines()
    assert f"Cannot list {bucket.url}" in line and fault in line and "hunter2" not in line
    assert not list(tmp_path.iterdir())
