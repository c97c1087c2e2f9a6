"""`Store.dataset` in torch's own DataLoader."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler

from foveal.runtime.errors import FovealError

VIEWS = ["resized", "spectral", "interest", "boxes"]


@pytest.mark.parametrize("split", [None, "train", "test"])
def test_it_gives_the_same_samples_as_samples(store, split):
    dataset, samples = store.dataset(VIEWS, split=split), list(store.samples(VIEWS, split))
    assert len(dataset) == len(samples) > 0
    np.testing.assert_equal(list(dataset), samples)
    for index in -1, np.int64(1), torch.tensor(2):
        np.testing.assert_equal(dataset[index], samples[index])


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_shuffled_workers_give_each_photo_once_with_its_own_labels(store, start):
    expected = {sample["id"]: sample for sample in store.samples(VIEWS, "train")}
    workers = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
    seed = torch.Generator().manual_seed(0)
    ids = []
    for batch in DataLoader(store.dataset(VIEWS, "train"), 5, True, generator=seed, **workers):
        ids += batch["id"]
        for key in *VIEWS, "votes", "score":
            np.testing.assert_array_equal(batch[key], [expected[i][key] for i in batch["id"]])
    assert ids != list(expected) and sorted(ids) == sorted(expected)


def test_ranks_share_the_photos_out(store):
    dataset = store.dataset([], "train")
    loaders = (DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 2, n)) for n in (0, 1))
    ids = [photo for loader in loaders for batch in loader for photo in batch["id"]]
    assert sorted(ids) == sorted(sample["id"] for sample in store.samples([], "train"))


@pytest.mark.parametrize("rows", [np.s_[:], np.s_[::2]], ids=["all", "some"])
@pytest.mark.parametrize("has_scores", [True, False], ids=["plain scores", "no labels"])
def test_missing_labels_are_batched_as_nan(store_copy, rows, has_scores):
    labels = store_copy.labels()
    votes, scores = labels.votes.copy(), labels.scores.copy()
    votes[rows] = 0
    if not has_scores:
        scores[rows] = np.nan
    store_copy.save(replace(labels, votes=votes, scores=scores))

    samples = list(store_copy.samples([]))
    [batch] = DataLoader(ConcatDataset([store_copy.dataset([])]), len(samples))
    assert batch["votes"].isnan().all(dim=1).tolist() == [s["votes"] is None for s in samples]
    np.testing.assert_array_equal(batch["score"], np.array([s["score"] for s in samples], float))


def test_a_wrong_view_or_split_is_refused_at_once(store):
    with pytest.raises(FovealError, match="did you mean resized"):
        store.dataset(["resize"])
    with pytest.raises(FovealError, match="Unknown split"):
        store.dataset([], "validation")
    with pytest.raises(FovealError, match="Give a list of views"):
        store.dataset("resized")


def test_reading_imports_no_torch(store):
    script = f"""
import sys
from foveal.shards import open_shards
assert open_shards({str(store.folder)!r}).dataset(["resized"])[0]["resized"].shape == (224, 224, 3)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
