"""Real photos that scikit-image ships, for the demo and the bench."""

from PIL import Image

from foveal.runtime.errors import missing_extra


def scene(name: str) -> Image.Image:
    try:
        from skimage import data
    except ImportError:
        raise missing_extra("Making sample photos", "demo") from None
    pixels = getattr(data, name)()
    return Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")
