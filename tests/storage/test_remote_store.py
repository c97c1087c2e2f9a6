import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from rich.filesize import decimal

from foveal.pipeline.cli import main as pipeline
from foveal.pipeline.packs.pack import pack
from foveal.runtime.devices import CPU
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import locate
from foveal.shards import open_shards
from foveal.shards.cache import RESERVED_BYTES, cache_folder
from foveal.shards.status import status_of
from foveal.shards.verify import verify
from foveal.tools.preview.command import preview_store
from foveal.train.cli import main as train
from foveal.train.data.loader import in_processes
from tests.samples import contents, run, wait_until
from tests.shards.test_store import DAMAGE, flip, write_store
from tests.storage.conftest import serving

pytestmark = pytest.mark.slow

TARS = ["paint/00000.tar", "paint/00001.tar"]
READ = """
import sys
from foveal.shards import open_shards
print([int(sample["view"][0]) for sample in open_shards(sys.argv[1]).samples(["view"])])
"""


def paint(folder, first=0):
    """Two shards, whose tars have the same sizes whatever `first` is."""
    return write_store(folder, {f"a.{n}": np.full(200, first + n) for n in range(4)})


def read(url):
    return [sample["view"][0] for sample in open_shards(url).samples(["view"])]


def reading(url):
    return subprocess.Popen([sys.executable, "-c", READ, url], stdout=subprocess.PIPE, text=True)


def cached():
    return sorted(p for p in cache_folder().rglob("*") if p.is_file() and p.name != ".lock")


def test_only_the_tars_that_are_read_are_fetched_and_only_once(bucket, gateway):
    local = paint(bucket.folder)
    assert status_of(open_shards(bucket.url)) == status_of(local)
    assert next(open_shards(bucket.url).samples(["view"]))["id"] == "a.0"
    assert gateway.fetched(".tar") == TARS[:1]
    assert read(bucket.url) == read(bucket.url) == [0, 1, 2, 3]
    assert gateway.fetched(".tar") == TARS


def test_the_forked_processes_that_feed_a_gpu_share_each_download(bucket, gateway):
    paint(bucket.folder)
    reader = open_shards(bucket.url).reader(["view"])
    levels = in_processes(lambda row: int(reader.read("view", row)[0]), range(4), 2, CPU)
    assert list(levels) == [0, 1, 2, 3]
    assert sorted(gateway.fetched(".tar")) == TARS


def test_a_changed_store_is_fetched_again_in_place_of_the_old(bucket):
    paint(bucket.folder)
    assert read(bucket.url) == [0, 1, 2, 3]
    paint(bucket.folder, first=10)
    assert read(bucket.url) == [10, 11, 12, 13]
    assert len(cached()) == 2


def test_a_store_that_changes_under_a_reader_is_refused_and_not_kept(bucket):
    paint(bucket.folder)
    reader = open_shards(bucket.url).reader(["view"])
    paint(bucket.folder, first=10)
    with pytest.raises(FovealError, match=f"{bucket.url}/paint/00000.tar .* was replaced"):
        reader.read("view", 0)
    assert not cached()


def test_a_damaged_copy_is_fetched_again(bucket, gateway):
    paint(bucket.folder)
    read(bucket.url)
    first, second = cached()
    flip(first, 700)
    second.write_bytes(second.read_bytes()[:2560])
    assert read(bucket.url) == [0, 1, 2, 3]
    assert gateway.fetched(".tar") == sorted(2 * TARS)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_in_the_bucket_is_named_and_left_alone(bucket, gateway, damage):
    paint(bucket.folder)
    assert verify(open_shards(bucket.url)) == (4, {})
    DAMAGE[damage](bucket.folder / TARS[1])
    assert list(verify(open_shards(bucket.url))[1]) == [f"{bucket.url}/{TARS[1]}"]
    assert not cached()
    with pytest.raises(FovealError, match=f"{bucket.url}/paint/00001.* copy"):
        read(bucket.url)
    assert {request.split()[0] for request in gateway.requests} == {"GET", "HEAD"}


def test_threads_and_processes_share_each_download(bucket, gateway):
    paint(bucket.folder)
    # Held back until every process has its last receipt, so that all want the tar at once.
    gateway.fault = lambda request: (
        request.endswith(".tar")
        and wait_until(lambda: len(gateway.fetched("paint/00001.receipt")) == 3)
    )
    reader = open_shards(bucket.url).reader(["view"])
    with reading(bucket.url) as one, reading(bucket.url) as other, ThreadPoolExecutor(8) as pool:
        views = pool.map(lambda row: reader.read("view", row)[0], 2 * [0, 1, 2, 3])
        assert list(views) == 2 * [0, 1, 2, 3]
        assert one.stdout.read() == other.stdout.read() == "[0, 1, 2, 3]\n"
    assert gateway.fetched(".tar") == TARS


def test_a_killed_download_leaves_no_lock_and_no_litter(bucket, gateway):
    paint(bucket.folder)
    killed = threading.Event()
    gateway.fault = lambda request: request.endswith(".tar") and not killed.wait()
    with reading(bucket.url) as process:
        wait_until(cached, process)
        process.kill()
    killed.set()
    assert read(bucket.url) == [0, 1, 2, 3]
    assert [path.suffix for path in cached()] == [".tar", ".tar"]


def test_the_cache_is_the_users_own_unless_it_is_moved(bucket, monkeypatch, tmp_path):
    paint(bucket.folder)
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(FovealError, match="Set FOVEAL_CACHE"):
        read(bucket.url)
    monkeypatch.delenv("FOVEAL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    read(bucket.url)
    assert len(contents(tmp_path / "foveal", "*.tar")) == 2


def test_the_cache_says_where_and_how_much_before_it_fetches(bucket, gateway, capsys):
    paint(bucket.folder)
    size = decimal(sum((bucket.folder / tar).stat().st_size for tar in TARS))
    open_shards(bucket.url).reader(["view"])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"up to {size} to the cache in {cache_folder()}" in line and "FOVEAL_CACHE" in line
    assert not gateway.fetched(".tar")
    read(bucket.url)
    capsys.readouterr()
    read(bucket.url)
    assert not capsys.readouterr().err


def test_the_cache_stops_before_its_disk_is_full(bucket, gateway, monkeypatch):
    paint(bucket.folder)
    size = (bucket.folder / TARS[0]).stat().st_size

    def disk_usage(_):
        free = RESERVED_BYTES + size - sum(copy.stat().st_size for copy in cached())
        return SimpleNamespace(total=10**12, free=free)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.raises(FovealError, match=f"{TARS[1]} .* too little space .* FOVEAL_CACHE"):
        read(bucket.url)
    assert gateway.fetched(".tar") == TARS[:1] and len(cached()) == 1


def test_with_no_credentials_a_public_bucket_is_read_and_not_written(bucket, gateway, monkeypatch):
    paint(bucket.folder)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    refusal = run("pipeline", "status", "--shards", bucket.url, ok=False).stderr
    assert "No AWS credentials were found" in refusal
    with serving(bucket.folder.parent) as public:
        monkeypatch.setattr(gateway, "upstream", public)
        with reading(bucket.url) as process:
            assert process.stdout.read() == "[0, 1, 2, 3]\n"
        words = f"--shards={bucket.url}", "--views=view", f"--out={bucket.url}/pack"
        assert "Cannot write" in run("pipeline", "pack", *words, ok=False).stderr
    assert not (bucket.folder / "pack").exists()


def test_a_url_with_no_store_is_refused(bucket):
    (bucket.folder / "notes.txt").touch()
    for url, problem in (bucket.url, "has no manifest"), (f"{bucket.url}/x", "does not exist"):
        with pytest.raises(FovealError, match=f"{url} {problem}"):
            open_shards(url)


def test_training_evaluation_and_preview_read_a_bucket(bucket, gateway, store, tmp_path):
    shutil.copytree(store.folder, bucket.folder / store.folder.name)
    url, out = f"{bucket.url}/{store.folder.name}", str(tmp_path / "run")

    def stdout_of(*words):
        result = CliRunner().invoke(train, [*words, "--device=cpu"], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    quick = ["--model=single-column", "--backbone=alexnet", "--batch-size=4", "--max-steps=1"]
    assert f"--shards {url}" in stdout_of("run", "--shards", url, "--out", out, *quick)
    remote, local = (
        json.loads(stdout_of("evaluate", out, "--json", "--shards", shards))
        for shards in (url, str(store.folder))
    )
    assert remote == local
    fetched = gateway.fetched(".tar")
    assert len(set(fetched)) == len(fetched) > 0
    assert not [name for name in fetched if "ingest" in name or "enhance" in name]
    remote, local = (preview_store(s, 1, None, [], "cpu") for s in (open_shards(url), store))
    assert remote.html() == local.html()


def test_a_pack_from_and_to_a_bucket_is_the_same_as_a_local_one(bucket, gateway, tmp_path):
    (bucket.folder / "store").mkdir()
    local = paint(bucket.folder / "store")
    pack(local, ["view"], tmp_path / "pack")
    expected = contents(tmp_path / "pack", "[!.]*")
    words = ["pack", f"--shards={bucket.url}/store", "--views=view", f"--out={bucket.url}/pack"]

    gateway.fault = lambda request: request.endswith(TARS[1]) and 503
    assert "Cannot read" in CliRunner().invoke(pipeline, words, catch_exceptions=False).stderr
    assert contents(bucket.folder / "pack", "*.tar").items() < expected.items()

    gateway.fault = lambda request: None
    assert "Packed 4 photos" in CliRunner().invoke(pipeline, words, catch_exceptions=False).stdout
    assert contents(bucket.folder / "pack") == expected

    one = write_store(tmp_path, {"b": np.zeros(1)})
    gateway.fault = lambda request: request.startswith("PUT") and request.endswith(".tar") and 403
    with pytest.raises(FovealError, match="Cannot write"):
        pack(one, ["view"], locate(f"{bucket.url}/pack"), overwrite=True)
    assert contents(bucket.folder / "pack") == expected

    gateway.fault = lambda request: None
    record = pack(one, ["view"], locate(f"{bucket.url}/pack"), overwrite=True)
    assert set(contents(bucket.folder / "pack")) == {"pack.json", *record["tars"]}
    with pytest.raises(FovealError, match="already holds other files"):
        pack(one, ["view"], locate(f"{bucket.url}/store"), overwrite=True)
