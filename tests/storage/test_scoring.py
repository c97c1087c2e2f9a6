import shutil

import pytest

from foveal.runtime.errors import FovealError
from foveal.shards.containers import read_samples
from foveal.shards.containers.streams import version_of
from foveal.tools.score.inputs import Inputs
from foveal.tools.select.chosen_rows import Rule
from foveal.tools.select.command import select_best
from tests.shards.containers.files import img2dataset, jpeg, write_parquet

pytestmark = pytest.mark.slow


def test_a_data_set_is_listed_and_streamed_from_a_bucket(bucket):
    img2dataset(bucket.folder / "set", 2, 1)
    write_parquet(bucket.folder / "set/more.parquet", jpg=[jpeg(2)])
    paths = [source.path for source in Inputs([f"{bucket.url}/set/"]).sources()]
    assert paths == [f"{bucket.url}/set/{n}" for n in ("00000.tar", "00001.tar", "more.parquet")]
    assert [s.image for path in paths for s in read_samples(path)] == list(map(jpeg, range(3)))

    version, tar = version_of(paths[0]), bucket.folder / "set/00000.tar"
    tar.write_bytes(tar.read_bytes()[:2048])
    assert version_of(paths[0]) != version
    with pytest.raises(FovealError, match="cut short"):
        list(read_samples(paths[0]))


def test_samples_are_selected_from_a_bucket(bucket, tmp_path):
    _, (_, key) = img2dataset(bucket.folder, 1, 2)
    write_parquet(bucket.folder / "more.parquet", jpg=[jpeg(2)])
    scores = tmp_path / "scores.csv"
    rows = f"{bucket.url}/00000.tar,{key},1", f"{bucket.url}/more.parquet,0,1"
    scores.write_text("\n".join(["path,key,score", *rows]))
    select_best(scores, Rule(2), tmp_path / "best", "tars", False)
    assert [s.image for s in read_samples(f"{tmp_path}/best/00000.tar")] == [jpeg(1), jpeg(2)]
    (bucket.folder / "00000.tar").unlink()
    with pytest.raises(FovealError, match=r"00000\.tar"):
        select_best(scores, Rule(2), tmp_path / "other", None, False)


def test_a_store_in_a_bucket_gives_the_tars_of_its_photos(bucket, store, capsys):
    shutil.copytree(store.folder, bucket.folder / "store")
    paths = [source.path for source in Inputs([f"{bucket.url}/store"]).sources()]
    assert paths == [f"{bucket.url}/store/ingest/0000{n}.tar" for n in range(2)]
    assert "cache" not in capsys.readouterr().err
