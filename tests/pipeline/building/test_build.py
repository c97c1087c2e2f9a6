import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import webdataset
from threadpoolctl import threadpool_info

from foveal.pipeline.building.build import build_shards, plan_build, run_stage
from foveal.pipeline.building.sharding import OriginalFiles, plan_shards
from foveal.pipeline.building.worker import build_shard
from foveal.pipeline.datasets import DatasetSpec
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.cluster.resources import WorkerResources
from foveal.runtime.errors import FovealError
from foveal.runtime.weights import weights_file
from foveal.shards import open_shards
from foveal.shards.status import status_of
from foveal.shards.verify import verify
from tests.samples import contents, gap, picture, rated_folder, run, times, touched

IMAGES = ["resized", "padded", "center", "crop0", "crop1", "crop2", "enhanced"]
MAPS = ["spectral", "finegrained"]


def build_without_torch(source, out, *options):
    words = ["build-shards", "--dataset=folder", f"--root={source.root}", f"--out={out}", *options]
    script = f"""
import sys
from foveal.pipeline.cli import main
main({words}, standalone_mode=False)
assert not {{"torch", "distributed"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def stages_of(tars):
    return {name.split("/")[0] for name in tars}


@pytest.mark.parametrize("count", [1, 17, 576, 70_000])
def test_the_plan_deals_each_photo_once_and_only_appends(tmp_path, count):
    def originals(numbers):
        return list(map(str, numbers)), OriginalFiles(
            tmp_path, {str(n): f"{n}.jpg" for n in numbers}
        )

    plan = plan_shards([], *originals(range(count)), None)
    assert sorted(int(photo) for shard in plan for photo in shard.ids) == list(range(count))
    assert max(len(shard.ids) for shard in plan) <= 1000
    assert len(plan) >= min(64, count / 16)
    grown = plan_shards(plan, *originals(range(count + 3, -1, -1)), count + 2)
    assert grown[:-1] == plan and len(grown[-1].ids) == 2


@pytest.mark.slow
class TestBuilds:
    def test_every_view_has_its_documented_form(self, store):
        samples = list(store.samples([*IMAGES, *MAPS, "interest"]))
        assert sorted(s["id"] for s in samples) == sorted(f"{n}.jpg" for n in range(20))
        for sample in samples:
            assert {(sample[v].shape, sample[v].dtype.name) for v in IMAGES} == {
                ((224, 224, 3), "uint8")
            }
            assert {(sample[v].shape, sample[v].dtype.name) for v in MAPS} == {
                ((224, 224), "uint8")
            }
            assert sample["interest"].shape == (14, 14)
            assert sample["interest"].sum() == pytest.approx(1, abs=0.02)
            assert sample["votes"].sum() == 13 + int(sample["id"].removesuffix(".jpg"))
            assert 0 < gap(sample["enhanced"], sample["resized"]).mean() < 20

    def test_interests_receipt_records_its_weights(self, store):
        digest = hashlib.sha256(weights_file("resnet50.tv_in1k").read_bytes()).hexdigest()
        assert store.shards[0].receipt("interest").weights == digest

    def test_stock_webdataset_finds_the_same_keys_in_every_tar(self, store):
        keys = set()
        for tar in store.folder.glob("*/00000.tar"):
            samples = webdataset.WebDataset(str(tar), shardshuffle=False).decode("rgb8")
            keys.add(tuple(sample["__key__"] for sample in samples))
        assert [len(order) for order in keys] == [10]

    def test_a_repeated_build_writes_nothing_and_imports_no_torch(self, source, store_copy):
        before = times(store_copy.folder)
        build_without_torch(source, store_copy.folder)
        assert times(store_copy.folder) == before

    def test_resized_alone_needs_no_torch_and_has_the_same_bytes(self, source, store, tmp_path):
        build_without_torch(source, tmp_path, "--views=resized", "--device=cpu")
        for stage in "ingest", "resize":
            assert contents(tmp_path / stage) == contents(store.folder / stage)

    def test_a_build_in_parts_gives_the_same_bytes_as_one_in_one_go(self, source, store, tmp_path):
        part = build_shards(source, tmp_path, views=["enhanced"], compute=Compute("cpu"))
        assert stages_of(contents(tmp_path, "*.tar")) == {"ingest", "resize", "interest", "enhance"}
        with pytest.raises(FovealError, match="Run: pipeline run-stage random-crops --shards"):
            part.samples(["crop1"])
        before = times(tmp_path)
        build_shards(source, tmp_path, compute=Compute("cpu"))
        assert not stages_of(touched(before, tmp_path)) & {
            "ingest",
            "resize",
            "interest",
            "enhance",
        }
        assert contents(tmp_path) == contents(store.folder)

    def test_a_cluster_gives_the_same_bytes_as_a_small_build(self, source, store, tmp_path):
        build_shards(source, tmp_path, compute=Compute("cpu", workers_per_gpu=1))
        assert contents(tmp_path) == contents(store.folder)

    def test_a_small_build_needs_no_dask_and_restores_the_threads(self, tmp_path, monkeypatch):
        def threads():
            pools = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
            return torch.get_num_threads(), cv2.getNumThreads(), pools

        monkeypatch.setattr(Compute, "workers", None)
        source, before = rated_folder(tmp_path / "photos", 2, (64, 48)), threads()
        build_shards(source, tmp_path / "out", views=["resized"], compute=Compute("cpu"))
        assert threads() == before

    def test_a_rerun_touches_only_what_depends_on_it_and_a_build_keeps_it(self, source, store_copy):
        folder, before = store_copy.folder, times(store_copy.folder)
        run(
            "pipeline",
            "run-stage",
            "interest",
            "--shards",
            folder,
            "--set",
            "interest.layer=layer4",
        )
        assert stages_of(touched(before, folder)) == {"interest", "enhance"}
        assert next(open_shards(folder).samples(["interest"]))["interest"].shape == (7, 7)
        assert plan_build(source, folder, None, {}, None).jobs == []

    def test_enhance_reruns_without_photos_or_resnet_and_stops_an_open_reader(self, store_copy):
        folder = store_copy.folder
        reader = store_copy.reader(["enhanced"])
        old = reader.read("enhanced", 0)
        for tar in folder.glob("ingest/*.tar"):
            tar.write_bytes(bytes(tar.stat().st_size))
        assert len(verify(store_copy)[1]) == 2
        before = times(folder)
        store = run_stage(folder, "enhance", {"enhance": {"brightness": "40"}}, Compute("cpu"))
        assert stages_of(touched(before, folder)) == {"enhance"}
        assert store.reader(["enhanced"]).read("enhanced", 0).mean() > old.mean()
        with pytest.raises(FovealError, match="rebuilt while it was being read"):
            reader.read("enhanced", 0)

    @pytest.mark.parametrize(
        ("stage", "settings", "message"),
        [
            ("enhanse", {}, "did you mean enhance"),
            ("enhance", {"interest": {"layer": "layer1"}}, "leaves interest alone"),
            ("ingest", {"ingest": {"working_size": 400}}, "from the original photos"),
        ],
    )
    def test_a_rerun_that_cannot_work_changes_nothing(self, store_copy, stage, settings, message):
        before = times(store_copy.folder)
        with pytest.raises(FovealError, match=message):
            run_stage(store_copy.folder, stage, settings)
        assert times(store_copy.folder) == before

    def test_a_store_with_a_stage_of_its_makers_own_says_so(self, store_copy):
        manifest = store_copy.folder / "manifest.json"
        manifest.write_text(manifest.read_text().replace('"pad"', '"frame"'))
        with pytest.raises(FovealError, match="stage 'frame' that this Foveal lacks"):
            run_stage(store_copy.folder, "resize", {})

    def test_a_worker_with_a_gpus_code_and_threads_builds_the_same_views(
        self, source, store, tmp_path, monkeypatch
    ):
        monkeypatch.setattr("foveal.pipeline.stages.batch.prefers_canvas", lambda _: True)
        monkeypatch.setattr("foveal.pipeline.stages.batch.batch_size_for", lambda *_: 3)
        views = ["padded", "crop2", "spectral"]
        build = plan_build(source, tmp_path, views, {}, None)
        build.store.save(build.labels)
        for job in build.jobs:
            build_shard(job, WorkerResources("cpu", threads=2))
        for sample, expected in zip(build.store.samples(views), store.samples(views), strict=True):
            assert all(gap(sample[view], expected[view]).mean() < 0.1 for view in views)

    def test_a_dry_run_estimates_the_size_and_writes_nothing(self, source, store, tmp_path):
        words = "--dataset", "folder", "--root", source.root, "--out", tmp_path / "new", "--dry-run"
        assert "for 20 photos in 2 shards" in run("pipeline", "build-shards", *words).stdout
        assert not (tmp_path / "new").exists()
        estimate = plan_build(source, tmp_path, None, {}, None).stage_sizes().total()
        assert 1 < estimate / sum(tar.stat().st_size for tar in store.folder.glob("*/*.tar")) < 3

    def test_every_row_is_stored_skipped_or_beyond_the_limit(self, tmp_path):
        source, out = rated_folder(tmp_path / "photos", 8, (64, 48)), tmp_path / "out"
        (source.root / "0.jpg").unlink()
        (source.root / "1.jpg").write_bytes(b"")
        (source.root / "2.jpg").write_bytes((source.root / "3.jpg").read_bytes()[:-100])
        status = status_of(
            build_shards(source, out, views=["resized"], limit=2, compute=Compute("cpu"))
        )
        assert (status.read, status.stored, len(status.skipped), status.beyond_limit) == (
            8,
            1,
            2,
            5,
        )

        words = "--dataset", "folder", "--root", source.root, "--out", out, "--views", "resized"
        summary = run("pipeline", "build-shards", *words).stdout
        assert "Read 8 rows: 5 stored, 3 skipped" in summary
        assert "skipped, empty file: 1 (1.jpg)" in summary
        status = json.loads(run("pipeline", "status", "--shards", out, "--json").stdout)
        assert {skip["file"]: skip["reason"] for skip in status["skipped"]} == {
            "0.jpg": "missing",
            "1.jpg": "empty file",
            "2.jpg": "truncated or corrupt",
        }
        assert (
            status["stages"]["resize"]["shards"]["fresh"]
            == status["stages"]["pad"]["shards"]["missing"]
            == 2
        )
        assert str(tmp_path) not in (out / "manifest.json").read_text()

    def test_a_build_that_can_store_nothing_fails(self, tmp_path):
        (tmp_path / "a.jpg").write_text("not a photo")
        words = (
            "--dataset",
            "folder",
            "--root",
            tmp_path,
            "--out",
            tmp_path / "out",
            "--views",
            "resized",
        )
        assert (
            "a.jpg (not a photo in a known format)"
            in run("pipeline", "build-shards", *words, ok=False).stderr
        )

    def test_changes_redo_only_their_shards_and_move_no_split(self, tmp_path):
        root, out = tmp_path / "photos", tmp_path / "out"
        root.mkdir()
        scores = {f"{n}.jpg": 1 + n % 5 for n in range(64)}
        for number in range(65):
            picture(number, (48, 32)).save(root / f"{number}.jpg")

        def build(root=root):
            (root / "scores.csv").write_text(
                "photo,score\n" + "".join(f"{k},{v}\n" for k, v in scores.items())
            )
            before = times(out) if out.exists() else {}
            store = build_shards(
                DatasetSpec("folder", root), out, views=["resized"], compute=Compute("cpu")
            )
            return store, {s["id"]: s for s in store.samples(["resized"])}, touched(before, out)

        store, old, _ = build()
        relabelled, changed, removed = (shard.plan.ids[0] for shard in store.shards[:3])
        scores |= {relabelled: 2.5, "64.jpg": 3}
        picture(99, (48, 32)).save(root / changed)
        del scores[removed]
        _, new, rebuilt = build()
        assert rebuilt == {
            f"{stage}/0000{n}.tar" for stage in ("ingest", "resize") for n in (1, 2, 4)
        }
        assert new.keys() ^ old.keys() == {removed, "64.jpg"}
        assert (new[relabelled]["score"], new[relabelled]["votes"]) == (2.5, None)
        assert not np.array_equal(new[changed]["resized"], old[changed]["resized"])
        assert all(new[photo]["split"] == old[photo]["split"] for photo in new.keys() & old.keys())

        copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
        assert stages_of(build(copy)[2]) == {"ingest"}

    def test_a_store_is_not_replaced_by_another_data_set(self, source, store_copy, tmp_path):
        other = rated_folder(tmp_path / "other", 2, (32, 32))
        before = times(store_copy.folder)
        for wrong in replace(source, dataset="ava"), other:
            with pytest.raises(FovealError, match="another folder"):
                build_shards(wrong, store_copy.folder)
        assert times(store_copy.folder) == before
        pruned = build_shards(
            other, store_copy.folder, views=["resized"], prune=True, compute=Compute("cpu")
        )
        assert {sample["id"] for sample in pruned.samples(["resized"])} == {"0.jpg", "1.jpg"}
