"""Writes a run as one ONNX graph, so that only decoding and resizing stay outside it."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor, nn

from foveal.pipeline.ops.adaptive_filter import adaptive_filter
from foveal.pipeline.ops.excitation import Excitation
from foveal.runtime.devices import CPU
from foveal.runtime.errors import FovealError, missing_extra
from foveal.runtime.files import write_if_changed
from foveal.runtime.outputs import check_may_write
from foveal.runtime.terminal import say
from foveal.runtime.weights import weights_file
from foveal.tools.scorer.scorer import Scorer
from foveal.train.builtin import DESCRIPTIONS, heads_of, terms_of
from foveal.train.checkpoints.builtin import load_heads
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.runs.lookup import load_run

EXPORTABLE_VIEWS = ("resized", "enhanced")
TOLERANCE = 0.02  # On a scale up to 1-10, and in proportion on a wider one.


class Graph(nn.Module):
    """(N, S, S, 3) uint8 `resized` views -> (N, outputs) probabilities, in fp32.

    A built-in model also returns its (N,) scores, and those of each of its heads.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint, self.model = checkpoint, checkpoint.model(CPU)
        self.heads = load_heads(checkpoint)
        recipe = checkpoint.card.recipe
        self.filter = recipe.get("enhance")
        if self.filter:
            interest = recipe["interest"]
            self.interest = Excitation(
                load_file(weights_file(interest["weights"])), interest["layer"]
            )

    def forward(self, resized: Tensor) -> tuple[Tensor, ...]:
        views = {"resized": resized}
        if self.filter:
            views["enhanced"] = adaptive_filter(resized, self.interest(resized)[0], **self.filter)
        features = self.model.encode_inputs(views, in_fp32=True)
        distribution = self.model.predict(features)
        if not self.checkpoint.builtin:
            return (distribution,)
        score = distribution @ distribution.new_tensor(self.checkpoint.card.task.scale.ratings)
        return distribution, score, *(head(features) for head in self.heads.values())


def export(run: Path, out: Path, *, overwrite: bool = False) -> float:
    """Write the graph if it agrees with `Scorer`, and return the largest difference."""
    if not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise missing_extra("Export", "onnx")
    check_may_write(out, overwrite, [run])
    checkpoint = load_run(run)
    card = checkpoint.card
    if unsupported := [view for view in card.views if view not in EXPORTABLE_VIEWS]:
        raise FovealError(
            f"{card.settings.model} cannot be exported: it reads {', '.join(unsupported)}, "
            "and a graph has only the views resized and enhanced."
        )
    if name := checkpoint.builtin:
        say(f"Exporting the built-in model `{name}` ({DESCRIPTIONS[name]}).")
    content = _to_onnx(checkpoint)
    difference = _max_difference(content, Scorer(checkpoint, CPU, "fp32"))
    if not difference <= TOLERANCE * max(1, card.task.score_range / 9):
        raise FovealError(
            f"The graph was not written: its scores are up to {difference:.3f} off the run's."
        )
    write_if_changed(out, content)
    return difference


def _to_onnx(checkpoint: Checkpoint) -> bytes:
    side = checkpoint.card.settings.input_size
    scores = ["score", *heads_of(checkpoint.builtin)] if checkpoint.builtin else []
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", FutureWarning)  # They are about the exporter's internals.
        program = torch.onnx.export(
            Graph(checkpoint).eval(),
            (torch.zeros(2, side, side, 3, dtype=torch.uint8),),
            input_names=["resized"],
            output_names=["distribution", *scores],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program is not None
    proto, card = program.model_proto, checkpoint.card
    # The exporter notes where each node came from, which gives away this machine's paths.
    for part in proto.graph, *proto.graph.node, *proto.graph.value_info:
        del part.metadata_props[:]
    metadata: dict[str, object] = {
        "ratings": [0, 1] if card.task.is_classifier else card.task.scale.ratings,
        "recipe": card.recipe,
        "task": asdict(card.task),
        "settings": asdict(card.settings),
    }
    if checkpoint.builtin:
        terms = "\n".join(terms_of(checkpoint.builtin).values())
        metadata |= {"model": checkpoint.builtin, "terms": terms}
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return proto.SerializeToString()


def _max_difference(content: bytes, scorer: Scorer) -> float:
    """The largest difference between the graph's scores and the scorer's, on three test images."""
    import onnxruntime

    # A real photo that is sure to be installed.
    image = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    # Flat areas leave units with no input at all, which is where a graph's divisions go wrong.
    images = [image, image.crop((200, 300, 400, 600)), ImageOps.expand(image, 400, "black")]
    size = (scorer.card.settings.input_size,) * 2
    resized = np.array([each.resize(size, Image.Resampling.LANCZOS) for each in images])
    distributions, *_ = onnxruntime.InferenceSession(content).run(None, {"resized": resized})
    expected = np.array([score.score for score in scorer(resized)], float)
    return float(np.abs(scorer.card.task.scores(distributions) - expected).max())
