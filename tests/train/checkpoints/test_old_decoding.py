"""A run on fully decoded photos, given a store that decodes large photos at a reduced size."""

from dataclasses import replace

import pytest

from foveal.pipeline.building.build import build_shards
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.errors import FovealError
from foveal.shards.copies.signatures import FLAT_SIGNATURE
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.runs.launch import train
from foveal.train.runs.plan import RunPlan
from foveal.train.settings import Settings
from tests.own_code import as_a_new_process
from tests.samples import rated_folder
from tests.train import toy


@pytest.mark.slow
@as_a_new_process()
def test_resuming_and_init_name_the_option_that_restores_the_decoding(tmp_path):
    source = rated_folder(tmp_path / "photos", 2, (2000, 1700), ("train", "val"))
    options = {"views": ["resized"], "compute": Compute("cpu")}
    full = {"ingest": {"decode": "full"}}
    old = build_shards(source, tmp_path / "old", settings=full, **options)
    new = build_shards(source, tmp_path / "new", **options)
    settings, run = Settings(f"{toy.__name__}:Toy"), tmp_path / "run"
    train(old, settings, run, device="cpu")
    with pytest.raises(FovealError, match=r"--set=ingest\.decode=full"):
        train(new, settings, run, device="cpu")

    init = Checkpoint.load(run)
    RunPlan.create(new, settings, "cpu", init)  # Its signatures find its photos in any store.
    version_1 = replace(init, trained_on=dict.fromkeys(init.trained_on, FLAT_SIGNATURE))
    with pytest.raises(FovealError, match=r"cannot be kept out.*--set=ingest\.decode=full"):
        RunPlan.create(new, settings, "cpu", version_1)
