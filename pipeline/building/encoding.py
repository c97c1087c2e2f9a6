"""Turns a batch's views into tar members."""

from collections.abc import Mapping

from torch import Tensor

from foveal.pipeline.ops.deflate import deflate
from foveal.runtime.transfers import fetch
from foveal.shards.codec import Member, encode, fits_png, png


def encode_views(views: Mapping[str, Tensor], *, in_torch: bool) -> dict[str, list[Member]]:
    """Encode each photo's row of each view, as PNG or NPY.

    With `in_torch`, torch compresses the images. That beats zlib only on a GPU.
    """
    deflated = {
        view: deflate(images)
        for view, images in views.items()
        if in_torch and fits_png(images.shape[1:], str(images.dtype).removeprefix("torch."))
    }
    parts = {view: deflated.get(view, (tensor,)) for view, tensor in views.items()}
    arrays = iter(fetch(part for view in views for part in parts[view]))
    members = {}
    for view, tensor in views.items():
        if view in deflated:
            streams = zip(next(arrays), next(arrays), strict=True)
            members[view] = [png(tensor.shape[1:], stream[:size].data) for stream, size in streams]
        else:
            members[view] = list(map(encode, next(arrays)))
    return members
