from click.testing import CliRunner

from foveal.runtime.errors import FovealError
from foveal.tools.cli import main


def test_the_demo_builds_with_the_workers_that_it_is_given(tmp_path, monkeypatch):
    def stop(*_, compute, **__):
        raise FovealError(f"Building with {compute.workers_per_gpu}.")

    monkeypatch.setattr("foveal.tools.demo.write_demo_photos", lambda _: None)
    monkeypatch.setattr("foveal.tools.demo.build_shards", stop)
    result = CliRunner().invoke(main, ["demo", f"--out={tmp_path}", "--workers-per-gpu=1"])
    assert "Building with 1." in result.stderr
