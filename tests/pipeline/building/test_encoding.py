import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from zlib_ng import zlib_ng

from foveal.pipeline.building.encoding import encode_views
from foveal.pipeline.ops.deflate import deflate
from foveal.shards.codec import decode
from tests.samples import DEVICES, picture

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))


@given(arrays(np.uint8, SHAPES))
def test_zlib_gets_pngs_rows_back_from_any_images(images):
    for stream, size, grey in zip(*deflate(torch.from_numpy(images)), images, strict=True):
        content = zlib_ng.decompress(stream[:size].numpy().tobytes())
        rows = np.frombuffer(content, np.uint8).reshape(len(grey), -1)
        np.testing.assert_array_equal(rows[:, 1:].cumsum(axis=0, dtype=np.uint8), grey)


def test_the_distance_code_is_not_empty():
    streams, _ = deflate(torch.zeros(1, 2, 2, dtype=torch.uint8))
    bits = np.unpackbits(streams[0].numpy(), bitorder="little")
    start = 16 + 17 + 19 * 3 + 257 * 4  # After zlib's header, the block's and 257 code lengths.
    assert bits[start : start + 4].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("device", DEVICES)
def test_views_compressed_on_their_device_open_anywhere_and_are_about_as_small(device):
    photos = [np.array(picture(4 * number, (224, 224), scene=number)) for number in range(4)]
    noise = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    stripes = np.broadcast_to(np.arange(224, dtype=np.uint8)[:, None, None] % 2 * 128, noise.shape)
    colour = torch.from_numpy(np.stack([*photos, noise, stripes, 0 * noise])).to(device)
    views = {"colour": colour, "numbers": colour[:, :2, 0].float(), "grey": colour[..., 1]}
    by_torch, by_zlib = (encode_views(views, in_torch=in_torch) for in_torch in (True, False))

    assert by_torch["numbers"] == by_zlib["numbers"]
    for view in "colour", "grey":
        for member, expected in zip(by_torch[view], views[view].cpu(), strict=True):
            np.testing.assert_array_equal(decode(member.content), expected)
            np.testing.assert_array_equal(Image.open(io.BytesIO(member.content)), expected)
        size, least = (sum(len(m.content) for m in side[view][:4]) for side in (by_torch, by_zlib))
        assert size < 1.15 * least
