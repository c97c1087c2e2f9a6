import io
import pickle
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from foveal.pipeline.stages.ingest import NEW_RECIPE
from foveal.runtime.devices import CPU
from foveal.runtime.errors import FovealError
from foveal.tools import Scorer
from foveal.tools.scorer.parallel import map_batches
from foveal.tools.scorer.preprocess import Preprocessor
from foveal.train.checkpoints.builtin import load_builtin
from tests.samples import picture


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(("count", "threads_each"), [(1, 4), (2, 2), (9, 1)])
def test_batches_share_the_cores_in_order_and_leave_the_hosts_threads_alone(count, threads_each):
    before, after = torch.get_num_threads(), []
    results = map_batches(lambda n: (n, torch.get_num_threads()), iter(range(count)), CPU, 4)
    assert list(results) == [(n, threads_each) for n in range(count)]
    thread = threading.Thread(target=lambda: after.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert [torch.get_num_threads(), *after] == [before] * 2


def test_a_batch_can_be_held_to_one_core():
    threads = map_batches(lambda _: torch.get_num_threads(), iter([0]), CPU, 4, may_share=False)
    assert list(threads) == [1]


def test_a_single_batch_runs_on_the_callers_thread_without_its_autocast():
    def state(_):
        return threading.current_thread(), torch.is_autocast_enabled("cpu")

    with torch.autocast("cpu"):
        assert list(map_batches(state, iter([0]), CPU, 4)) == [(threading.current_thread(), False)]
        assert torch.is_autocast_enabled("cpu")


def test_decoders_that_resize_give_the_same_view_and_signature():
    inputs = [png(picture(0, (900, 500))), picture(1)]

    def made(keep_photos):
        preprocessor = Preprocessor(NEW_RECIPE, ["resized"], CPU, keep_photos=keep_photos)
        batch = list(preprocessor.decode(inputs, 2, 1, signatures=True))
        assert (batch[0].photo.pixels.shape == (224, 224, 3)) != keep_photos
        return preprocessor.make_views(batch)["resized"].tolist(), [i.signature for i in batch]

    assert made(True) == made(False)


@pytest.mark.slow
def test_siglip_is_near_fp32_and_the_same_alone_in_a_batch_as_bytes_and_once_pickled():
    photos = [picture(number) for number in range(5)]
    as_run = replace(load_builtin("builtin"), builtin=None)  # So that it merges no tokens.
    scorer = Scorer(as_run, CPU, cores=2)
    scores = [score.score for score in scorer(photos)]
    exact = [score.score for score in Scorer.load(device="cpu", precision="fp32")(photos)]
    assert np.abs(np.subtract(scores, exact)).max() < 0.06
    alone = [scorer(photo)[0].score for photo in photos]
    assert alone == pytest.approx(scores, abs=1e-4)

    good, bad = pickle.loads(pickle.dumps(scorer))([png(photos[3]), b"text"], keys=["a", "b"])
    assert (good.key, good.score) == ("a", pytest.approx(scores[3], abs=1e-4))
    assert (bad.key, bad.error) == ("b", "not a photo in a known format")
    with pytest.raises(ValueError, match="shorter"):
        scorer([b"", b""], keys=["a"])
    with pytest.raises(FovealError, match="precision"):
        Scorer.load(precision="int4")
