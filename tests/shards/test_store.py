import io
import json
import pickle
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from foveal.runtime.errors import FovealError
from foveal.shards import Store, open_shards
from foveal.shards.codec import Member, decode, encode, tar_key
from foveal.shards.copies.signatures import FLAT_SIGNATURE
from foveal.shards.labels import Labels, Scale
from foveal.shards.manifest import Manifest, ShardPlan
from foveal.shards.recipe import FILE, Recipe, StageSpec, ViewSpec
from foveal.shards.shard import State
from foveal.shards.splits import hash_splits
from foveal.shards.verify import verify

RECIPE = Recipe(
    {
        "ingest": StageSpec({}, [], {"photo": FILE}),
        "paint": StageSpec({"n": 1}, ["photo"], {"view": ViewSpec("image", (None, None, 3))}),
    }
)


def write_store(folder, views, per_shard=2):
    ids = list(views)
    plan = [ShardPlan(ids[n : n + per_shard], "") for n in range(0, len(ids), per_shard)]
    scale = Scale("votes", (1.0, 2.0))
    store = Store(folder, Manifest("folder", scale, "", RECIPE, list(RECIPE.stages), plan, [], 0))
    votes = np.array([[1.0, n] for n in range(len(ids))])
    store.save(Labels(ids, hash_splits(ids, (1, 1, 1)), scale.mean(votes), votes))
    for shard in store.shards:
        for stage in RECIPE.stages:
            with shard.write(stage) as draft:
                for name in shard.plan.ids:
                    draft.tar.add(
                        name,
                        ascii(name),
                        {"photo": Member("bin", b"x"), "view": encode(views[name])},
                    )
                    draft.signatures += FLAT_SIGNATURE
    return open_shards(folder)


@pytest.fixture
def small(tmp_path):
    rng = np.random.default_rng(0)
    return write_store(
        tmp_path, {f"a.{n}": rng.integers(256, size=(20, 30, 3), dtype=np.uint8) for n in range(4)}
    )


sides = st.integers(1, 9)
any_view = st.one_of(
    arrays(np.uint8, st.tuples(sides, sides)),
    arrays(np.uint8, st.tuples(sides, sides, st.just(3))),
    arrays(np.float32, st.tuples(sides, sides)),
)
any_id = st.text(min_size=1) | st.sampled_from(["../x", "/etc", "a.1", "a.2", "\udcff", "é" * 200])


@settings(max_examples=25)
@given(st.dictionaries(any_id, any_view, min_size=1, max_size=5))
def test_any_ids_and_arrays_come_back_as_they_went_in(views):
    with tempfile.TemporaryDirectory() as folder:
        store = write_store(Path(folder), views)
        samples = list(store.samples(["view"]))
        assert [sample["id"] for sample in samples] == list(views)
        for number, sample in enumerate(samples):
            np.testing.assert_array_equal(sample["view"], views[sample["id"]], strict=True)
            assert sample["votes"].tolist() == [1, number]
        for shard in store.shards:
            with tarfile.open(shard.tar_path("paint")) as tar:
                names = tar.getnames()
            assert [name.split(".")[0] for name in names] == list(map(tar_key, shard.plan.ids))
            assert not any("/" in name or len(name) > 255 for name in names)


def test_stock_webdataset_decodes_the_same_images(small):
    tars = [str(shard.tar_path("paint")) for shard in small.shards]
    theirs = webdataset.WebDataset(tars, shardshuffle=False).decode("rgb8")
    for sample, ours in zip(theirs, small.samples(["view"]), strict=True):
        np.testing.assert_array_equal(sample["view.png"], ours["view"])


def test_splits_partition_the_samples(small):
    by_split = [s["id"] for split in ("train", "val", "test") for s in small.samples([], split)]
    assert sorted(by_split) == [f"a.{n}" for n in range(4)]
    with pytest.raises(FovealError, match="Unknown split 'validation'"):
        small.samples([], "validation")


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "missing": lambda tar: tar.unlink(),
    "cut at a member": lambda tar: tar.write_bytes(tar.read_bytes()[:2560]),
    "pixels altered": lambda tar: flip(tar, 700),
    "header altered": lambda tar: flip(tar, 0),
    "swapped": lambda tar: tar.write_bytes(tar.with_stem("00000").read_bytes()),
    "index altered": lambda tar: flip(tar.with_suffix(".receipt"), -5),
    "receipt garbled": lambda tar: tar.with_suffix(".receipt").write_text("[1"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_by_readers_and_by_verify(small, damage):
    tar = small.shards[1].tar_path("paint")
    assert verify(small) == (4, {})
    DAMAGE[damage](tar)
    with pytest.raises(FovealError, match="paint/00001"):
        list(small.samples(["view"]))
    for _ in range(2):
        assert list(verify(small)[1]) == [str(tar)]
    assert [shard.state("paint") for shard in small.shards] == [State.FRESH, State.MISSING]


def test_a_stale_view_is_refused_with_the_command_that_builds_it(small):
    steps = RECIPE.stages | {
        "paint": StageSpec({"n": 2}, ["photo"], {"view": ViewSpec("image", (None, None, 3))})
    }
    changed = Store(small.folder, replace(small.manifest, recipe=Recipe(steps)))
    with pytest.raises(
        FovealError, match=f"stale. Run: pipeline run-stage paint --shards {small.folder}"
    ):
        changed.samples(["view"])


def test_altered_labels_are_noticed(small):
    path = small.folder / "labels.json"
    path.write_bytes(path.read_bytes().replace(b"1.5", b"1.6"))
    for action in verify, lambda store: store.samples([]):
        with pytest.raises(FovealError, match=r"labels\.json is damaged"):
            action(small)


def edit_manifest(store, **changes):
    path = store.folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_newer_format_is_refused_with_both_versions(small):
    edit_manifest(small, format=7)
    with pytest.raises(FovealError, match=r"version 7.*version 3"):
        open_shards(small.folder)


def test_an_untrusted_store_reaches_nothing_outside_it(small, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "paint"
    (small.folder / "paint").rename(elsewhere)
    (small.folder / "paint").symlink_to(elsewhere)
    for action in verify, lambda store: store.samples(["view"]):
        with pytest.raises(FovealError, match="leads outside"):
            action(small)
    edit_manifest(small, recipe={"../paint": {"parameters": {}, "reads": [], "writes": ["view"]}})
    with pytest.raises(FovealError, match="not a stage's name"):
        open_shards(small.folder)


def test_members_are_never_unpickled():
    wrapped = io.BytesIO()
    np.save(wrapped, np.array([print], object))
    for content in pickle.dumps(print), wrapped.getvalue():
        with pytest.raises(ValueError, match="pickle"):
            decode(content)


def test_each_shuffle_is_new_and_has_every_row_once(tmp_path):
    reader = write_store(tmp_path, {str(n): np.zeros(1) for n in range(70)}).reader([])
    rows = np.arange(3, 70)
    first, again, second = (reader.shuffled(rows, np.random.default_rng(s)) for s in (0, 0, 1))
    assert sorted(first) == sorted(second) == list(rows)
    assert list(first) == list(again) != list(second)


def test_hashed_splits_keep_their_proportions_and_never_move():
    ids = list(map(str, range(20_000)))
    splits = hash_splits(ids, (8, 1, 1))
    assert splits.count("train") / len(ids) == pytest.approx(0.8, abs=0.01)
    assert splits.count("test") / len(ids) == pytest.approx(0.1, abs=0.01)
    assert hash_splits(ids[::-7], (8, 1, 1)) == splits[::-7]
    assert hash_splits(ids, (8, 1, 1), seed=1) != splits
