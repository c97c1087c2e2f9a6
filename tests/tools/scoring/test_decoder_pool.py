import os
import pickle

import numpy as np
import psutil
import pytest

from foveal.pipeline.stages.ingest import Ingest
from foveal.tools.scoring.decoder_pool import DecoderPool, Decoding
from tests.samples import picture


@pytest.fixture
def decodes(tmp_path):
    """Checks that a pool gives a photo's pixels, from a path that is relative."""
    picture(0).save(tmp_path / "a.png")
    path = tmp_path / "a.png"
    return lambda pool: np.array_equal(
        pool.decode(Decoding(Ingest()), os.path.relpath(path)).photo.pixels, picture(0)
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
