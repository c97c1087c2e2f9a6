import errno
import hashlib
import os
import shutil
import stat
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
import torch
from click.testing import CliRunner

from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.runtime.devices import CPU, has_fast_bfloat16, has_fast_int8
from foveal.runtime.errors import FovealError
from foveal.tools import Scorer
from foveal.tools.cli import main
from foveal.tools.score_files.reader import read_scores
from foveal.tools.scorer.cache import BLOCK_BYTES, FOLDERS, Cache
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.models.base import Model
from foveal.train.models.siglip import Siglip
from tests.samples import picture

pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.fixture(scope="module")
def toy():
    """A ridge head on a tiny backbone, with random weights."""
    card = load_builtin("beauty").card
    card = replace(card, settings=replace(card.settings, backbone="test_vit.r160_in1k"))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Checkpoint(card, Siglip(card.settings, card.task.outputs).state_dict(), {}, [], [])


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(3):
        picture(number, (96, 64)).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def work(monkeypatch):
    """Gives the models loaded, the files decoded and the photos encoded since its last call."""
    counts = [], [], []

    def count(into, owner, name, size):
        original = getattr(owner, name)

        def counting(self, *arguments, **options):
            into.append(size(*arguments))
            return original(self, *arguments, **options)

        monkeypatch.setattr(owner, name, counting)

    count(counts[0], Checkpoint, "model", lambda _: 1)
    count(counts[1], DecoderPool, "map", lambda _, files: len(files))
    count(counts[2], Model, "encode_inputs", lambda images: len(images["resized"]))

    def since():
        totals = tuple(map(sum, counts))
        for each in counts:
            each.clear()
        return totals

    return since


def scored(checkpoint, photos, cache=True, **options):
    return list(
        Scorer(checkpoint, CPU, cores=1, cache=cache, **options).stream(photos, signatures=True)
    )


def changed(checkpoint, name):
    return replace(checkpoint, weights=checkpoint.weights | {name: checkpoint.weights[name] * 2})


def key_of(number, folder=None):
    digest = hashlib.sha256(str(number).encode()).digest()
    return digest if folder is None else digest + folder.to_bytes(2)


@pytest.mark.slow
def test_a_photo_is_decoded_and_encoded_once_for_every_head(toy, photos, work):
    other = changed(toy, "head.0.weight")
    fresh = [scored(each, photos, cache=False) for each in (toy, other)]
    assert work() == (2, 6, 6) and fresh[0][0].score != fresh[1][0].score
    assert scored(toy, photos) == fresh[0] and work() == (1, 3, 3)
    again = [scored(each, photos) for each in (toy, other)]
    assert again == fresh and work() == (0, 0, 0)
    assert [score.signature for score in again[0]] == [score.signature for score in fresh[0]]

    (photos / "0.png").rename(photos / "0 moved.png")
    picture(1, (96, 64)).save(photos / "1.png", compress_level=1)  # As a new rating would.
    assert [s.score for s in scored(toy, photos)] == [s.score for s in fresh[0]]
    assert work() == (0, 1, 0)
    picture(3).save(photos / "3.png")
    (photos / "broken.jpg").write_text("no photo")
    assert [bool(score.error) for score in scored(toy, photos)] == [False] * 4 + [True]
    assert work() == (1, 2, 1)


@pytest.mark.slow
def test_other_weights_views_or_kernels_get_their_own_features(toy, photos, work, monkeypatch):
    def with_recipe(**stages):
        return replace(toy, card=replace(toy.card, recipe=toy.card.recipe | stages))

    picture(0, (600, 400)).save(photo := photos / "large.png")
    scored(toy, photo)
    work()
    for other in changed(toy, "trunk.pos_embed"), with_recipe(ingest={"working_size": 300}):
        assert scored(other, photo) == scored(other, photo, cache=False)
        assert work() == (2, 2, 2)
    scored(toy, photo, precision="fp32")
    assert work() == ((1, 1, 1) if has_fast_bfloat16(CPU) else (1, 0, 0))  # Or "auto" was fp32.
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "another")
    scored(toy, photo, precision="fp32")
    assert work() == (1, 1, 1)


@pytest.mark.slow
@pytest.mark.skipif(not has_fast_int8(CPU), reason="this CPU has no int8 kernels")
def test_the_built_in_model_caches_for_a_lone_photo_what_it_gives_among_others(photos, work):
    scorer = Scorer(load_builtin("builtin"), CPU, cores=2, cache=True)
    for photo in photos.iterdir():
        scorer(photo)
    work()
    cached = scored(load_builtin("quality"), photos)
    assert work() == (0, 0, 0)
    scored(load_builtin("quality"), photo, precision="fp32")
    assert work() == (1, 1, 1)
    assert cached == scored(load_builtin("quality"), photos, cache=False)


def test_a_file_that_keeps_its_name_size_and_time_is_still_told_apart(toy, tmp_path):
    scores = []
    for number in range(2):
        picture(number, (96, 64)).save(photo := tmp_path / "a.bmp")
        os.utime(photo, ns=(0, 0))
        scores += scored(toy, photo)
    assert scores[0].score != scores[1].score
    assert scores[1:] == scored(toy, photo, cache=False)


def test_a_file_replaced_while_it_is_read_does_not_mislead_later(toy, photos, monkeypatch):
    first, decode = (photos / "0.png").read_bytes(), DecoderPool.map

    def replacing(*arguments):
        shutil.copy(photos / "1.png", photos / "0.png")
        return decode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(DecoderPool, "map", replacing)
        scored(toy, photos / "0.png")
    assert scored(toy, first) == scored(toy, first, cache=False)


@pytest.mark.parametrize("damage", [lambda old: old[:-4] + b"junk", lambda old: old[:2]])
def test_damage_costs_only_time(toy, photos, work, cache_folder, damage):
    fresh = scored(toy, photos)
    for file in cache_folder.glob("photos/*/*"):
        file.write_bytes(damage(file.read_bytes()))
    work()
    assert scored(toy, photos) == fresh and work() == (1, 3, 3)
    assert scored(toy, photos) == fresh and work() == (0, 0, 0)


def test_a_full_or_unusable_disk_costs_only_time(toy, photos, cache_folder, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fresh = scored(toy, photos, cache=False)
    cache_folder.write_text("no folder")
    assert scored(toy, photos) == fresh and "without the cache" in capsys.readouterr().err
    cache_folder.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10**6))
        assert scored(toy, photos) == fresh and not list(cache_folder.glob("photos/*/*"))
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert scored(toy, photos) == fresh and capsys.readouterr().err.count("No space left") == 1


def test_it_is_private_and_drops_the_least_recently_used(cache_folder):
    cache, keys = Cache(4 * BLOCK_BYTES * FOLDERS), [key_of(n, folder=7) for n in range(4)]
    assert stat.S_IMODE((cache_folder / "photos").stat().st_mode) == 0o700
    for age, key in enumerate(keys[:3]):
        cache.put(key, b"value")
        os.utime(next(cache_folder.rglob(key.hex())), (age, age))
    cache.get(keys[0])
    cache.put(keys[3], b"value")
    assert list(map(cache.get, keys)) == [b"value", None, b"value", b"value"]


def test_writers_at_once_keep_to_the_bound_and_never_read_a_wrong_value(cache_folder, capsys):
    def use(_):
        cache = Cache(8 * BLOCK_BYTES * FOLDERS)
        for key in (key_of(number % 5, folder=0) for number in range(200)):
            assert cache.get(key) in (None, key * 200)
            cache.put(key, key * 200)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    use(None)
    assert len(list(cache_folder.glob("photos/*/*"))) == 3 and not capsys.readouterr().err


def test_the_size_is_checked_and_zero_turns_it_off(toy, photos, cache_folder, monkeypatch):
    monkeypatch.setenv("FOVEAL_FEATURES_GB", "2 GB")
    with pytest.raises(FovealError, match="FOVEAL_FEATURES_GB must be a number"):
        scored(toy, photos)
    monkeypatch.setenv("FOVEAL_FEATURES_GB", "0")
    assert len(scored(toy, photos)) == 3 and not cache_folder.exists()


@pytest.fixture
def score(toy, tmp_path):
    toy.save(tmp_path / "toy.pt")

    def invoke(*words, ok=True):
        words = "score", tmp_path / "toy.pt", *words, "--device=cpu"
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert (result.exit_code == 0) == ok, result.output
        return result

    return invoke


def test_the_command_caches_files_and_on_request_tars(score, photos, tmp_path, work, cache_folder):
    shutil.copy(photos / "0.png", photos / "copy.png")
    with tarfile.open(tar := tmp_path / "a.tar", "w") as archive:
        archive.add(photos / "1.png", "a.png")
    fresh, in_tar = score(photos, "--format=csv", "--no-cache").stdout, score(tar).stdout
    assert "group" in fresh and not cache_folder.exists()
    score(photos, "--format=csv")
    work()
    assert score(photos, "--format=csv").stdout == fresh
    assert score(tar, "--cache").stdout == in_tar and work() == (0, 0, 0)


def test_features_go_to_parquet_and_python(toy, score, photos, tmp_path):
    score(photos, "--features", "--out", out := tmp_path / "scores.parquet")
    written = np.array(pyarrow.parquet.read_table(out)["features"].to_pylist(), np.float32)
    assert [row.path for row in read_scores(out)] == sorted(map(str, photos.iterdir()))
    scorer = Scorer(toy, CPU, cache=True)
    results = scorer(photos, features=True)
    assert np.array_equal(written, [result.features for result in results])
    probabilities = scorer.model.predict([[torch.tensor(written)]]).detach()
    assert np.allclose(probabilities, [result.distribution for result in results], atol=1e-5)
    assert scorer(photos)[0].features is None
    assert "Only Parquet holds" in score(photos, "--features", ok=False).stderr
