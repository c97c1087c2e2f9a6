"""Real photos that scikit-image ships, for the demo and the bench."""

from PIL import Image
from skimage import data


def scene(name: str) -> Image.Image:
    pixels = getattr(data, name)()
    return Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")
