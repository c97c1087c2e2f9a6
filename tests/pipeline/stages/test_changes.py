"""What happens to a store when its stages are added, fixed or given other parameters."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

from foveal.pipeline.building.build import build_shards, plan_build, run_stage
from foveal.pipeline.stages import STAGES
from foveal.pipeline.stages.base import Stage
from foveal.pipeline.stages.resize import Resize
from foveal.runtime.errors import FovealError
from foveal.shards import open_shards
from foveal.shards.recipe import ViewSpec
from tests.samples import contents, rated_folder, times, touched


@dataclass(frozen=True)
class Invert(Stage):
    reads = ("resized",)
    writes = ("inverted",)

    def __call__(self, batch):
        return [255 - batch.views["resized"]]


def stage_that_returns(array, spec):
    class Constant(Stage):
        writes = ("constant",)
        specs = (spec,)

        def __call__(self, batch):
            return [torch.stack([torch.from_numpy(array)] * len(batch.photos))]

    return Constant


@pytest.fixture
def photos(tmp_path):
    return rated_folder(tmp_path / "photos", 3, (600, 450))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def build(photos, out):
    """Builds some views, and returns the stages whose tars it wrote."""

    def build(*views, **settings):
        before = times(out)
        build_shards(photos, out, views=views, settings=settings)
        return {name.split("/")[0] for name in touched(before, out)}

    return build


def read(out, view):
    return np.stack([sample[view] for sample in open_shards(out).samples([view])])


def test_another_working_size_redoes_every_view_at_that_size(photos, out, build):
    build("resized", "center")
    assert build("resized", "center", ingest={"working_size": "320"}) == {
        "ingest",
        "resize",
        "center-crop",
    }
    samples = list(open_shards(out).samples(["resized", "center"]))
    assert len(samples) == 3
    for sample in samples:
        with Image.open(photos.root / sample["id"]) as original:
            reduced = original.resize((320, 240), Image.Resampling.LANCZOS)
        np.testing.assert_array_equal(sample["center"], reduced.crop((48, 8, 272, 232)))
        np.testing.assert_array_equal(
            sample["resized"], reduced.resize((224, 224), Image.Resampling.LANCZOS)
        )
    assert not build("resized", "center")  # The store remembers the size.


def test_a_raised_version_is_redone_by_the_next_build_and_readable_until_then(
    photos, out, build, monkeypatch
):
    class Mirrored(Resize):
        version = 2

        def __call__(self, batch):
            return [super().__call__(batch)[0].flip(2)]

    monkeypatch.setitem(STAGES, "invert", Invert)
    views = "inverted", "padded", "crop0"
    build(*views)
    resized = read(out, "resized")

    monkeypatch.setitem(STAGES, "resize", Mirrored)
    [job] = plan_build(photos, out, views, {}, None).jobs
    assert job.unfinished == ["resize", "invert"]
    before = times(out)
    run_stage(out, "random-crops", {"random-crops": {"seed": 1}})
    assert touched(before, out) == {"random-crops/00000.tar"}
    assert not build("padded")
    np.testing.assert_array_equal(read(out, "resized"), resized)
    np.testing.assert_array_equal(read(out, "inverted"), 255 - resized)

    assert build(*views) == {"resize", "invert"}
    np.testing.assert_array_equal(read(out, "inverted"), 255 - resized[:, :, ::-1])
    assert not build(*views)


def test_a_new_parameter_makes_tars_stale_only_away_from_its_default(out, build, monkeypatch):
    @dataclass(frozen=True)
    class Darkened(Resize):
        divisor: int = 1

        def __call__(self, batch):
            return [super().__call__(batch)[0] // self.divisor]

    monkeypatch.setitem(STAGES, "invert", Invert)
    build("inverted")
    resized, files = read(out, "resized"), contents(out)

    monkeypatch.setitem(STAGES, "resize", Darkened)
    assert not build("inverted") and not build("inverted", resize={"divisor": "1"})
    assert contents(out) == files
    assert build("inverted", resize={"divisor": "2"}) == {"resize", "invert"}
    np.testing.assert_array_equal(read(out, "inverted"), 255 - resized // 2)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 6), "int32"), ((4,), "int32"), ((4, 5), "int64")]
)
def test_a_view_that_does_not_match_its_spec_is_never_stored(out, build, monkeypatch, shape, dtype):
    stage = stage_that_returns(np.zeros(shape, dtype), ViewSpec("array", (None, 5), "int32"))
    monkeypatch.setitem(STAGES, "constant", stage)
    with pytest.raises(
        FovealError, match=rf"Stage constant .* {dtype} as constant, not \(None, 5\) int32"
    ):
        build("constant")
    assert not contents(out, "*.tar")


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "object"])
def test_a_view_that_cannot_be_stored_is_refused_before_any_work(out, build, monkeypatch, dtype):
    monkeypatch.setitem(
        STAGES, "constant", stage_that_returns(None, ViewSpec("array", (2,), dtype))
    )
    with pytest.raises(FovealError, match=f"cannot hold view constant as {dtype}"):
        build("constant")
    assert not contents(out)


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize(
    "shape", [(), (7,), (3, 4), (5, 4, 1), (5, 4, 3), (5, 4, 4), (2, 5, 4, 3)], ids=str
)
def test_a_uint8_array_that_is_no_image_round_trips(out, build, monkeypatch, shape, in_torch):
    array = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    monkeypatch.setitem(STAGES, "constant", stage_that_returns(array, ViewSpec("array", shape)))
    monkeypatch.setattr("foveal.pipeline.stages.batch.prefers_canvas", lambda _: in_torch)
    build("constant")
    np.testing.assert_array_equal(read(out, "constant"), np.stack([array] * 3), strict=True)
