import os
import pickle

import numpy as np
import psutil
import pytest

from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.pipeline.photos.decoding import Reason
from foveal.pipeline.stages.ingest import Ingest
from tests.samples import picture


@pytest.fixture
def decodes(tmp_path):
    """Checks that a pool gives a photo's pixels, from a path that is relative."""
    picture(0).save(tmp_path / "a.png")
    path = tmp_path / "a.png"
    return lambda pool: np.array_equal(
        pool.map(Ingest().from_file, [os.path.relpath(path)])[0].pixels, picture(0)
    )


def children():
    return set(psutil.Process().children())


def test_a_decoder_is_reused_replaced_when_killed_and_ends_with_its_pool(
    decodes, tmp_path, monkeypatch
):
    before, pool = children(), DecoderPool()
    assert decodes(pool)
    monkeypatch.chdir(tmp_path)
    assert decodes(pool)
    (decoder,) = children() - before
    decoder.kill()
    assert decodes(pool) and decodes(pickle.loads(pickle.dumps(pool)))
    del pool
    assert children() <= before


def test_a_host_that_cannot_start_python_decodes_by_itself(decodes, monkeypatch):
    monkeypatch.setattr("sys.executable", "/bin/false")
    assert decodes(DecoderPool())


class Crashing(Ingest):
    def from_file(self, source):
        return os._exit(1) if source == b"crash" else super().from_file(source)


def test_a_crash_costs_only_its_own_file_among_several(tmp_path):
    picture(0).save(path := tmp_path / "a.png")
    files = [str(path), b"crash", b"", path.read_bytes()]
    first, crashed, empty, last = DecoderPool().map(Crashing().from_file, files)
    assert (str(crashed), str(empty)) == (Reason.CRASHES, "empty file")
    assert first.digest == last.digest
