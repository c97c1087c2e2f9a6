"""How pleasant a picture's subject is, by SigLIP's text tower.

Few rated pictures are repulsive or heart-warming, so ratings alone cannot teach that.
"""

from collections.abc import Sequence

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor

from foveal.runtime.weights import PINS, find_weights
from foveal.shards.labels import Floats
from foveal.train.models.mobilenet import MOBILENET
from foveal.train.models.siglip import SIGLIP

OPPOSITES = {
    "a stunning photo": "a boring photo",
    "an outstanding picture": "a horrible picture",
    "an award-winning photograph": "a careless snapshot",
    "a masterpiece": "an amateurish picture",
    "a beautifully lit and composed picture": "a badly lit and cluttered picture",
    "a beautiful picture": "an ugly picture",
    "a lovely scene": "a repulsive scene",
    "a pleasant picture": "an unpleasant picture",
    "a delightful picture": "a disgusting picture",
    "a heart-warming picture": "a disturbing picture",
}
IMAGENET_CLASSES = 1000
PHRASES_PER_BATCH = 50


def siglip_direction() -> Floats:
    """The mean difference between the embeddings of the better phrases and of their opposites."""
    better, worse = _embed([*OPPOSITES, *OPPOSITES.values()]).chunk(2)
    return (better - worse).mean(dim=0).numpy()


def mobilenet_direction() -> Floats:
    """The same for MobileNet's embedding, by way of the names of the classes that it knows."""
    names = map(timm.data.ImageNetInfo().index_to_description, range(IMAGENET_CLASSES))
    values = _embed([f"a photo of a {name}" for name in names]).numpy() @ siglip_direction()
    classifier = load_file(find_weights(MOBILENET).file)["classifier.weight"][: len(values)]
    return (values - values.mean()) @ classifier.numpy()


@torch.no_grad()
def _embed(phrases: Sequence[str]) -> Tensor:
    from transformers import AutoTokenizer, SiglipTextModel, logging  # Slow to import.

    logging.set_verbosity_error()  # It would list every weight of the image tower as unused.
    revision = PINS[SIGLIP].revision
    tokenizer = AutoTokenizer.from_pretrained(SIGLIP, revision=revision)
    model = SiglipTextModel.from_pretrained(SIGLIP, revision=revision)
    tokens = tokenizer(phrases, padding="max_length", max_length=64, return_tensors="pt")
    batches = tokens["input_ids"].split(PHRASES_PER_BATCH)
    return torch.nn.functional.normalize(torch.cat([model(each).pooler_output for each in batches]))
