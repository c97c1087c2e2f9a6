"""The plain baseline: each job as a competent researcher would write it with stock parts.

It borrows Foveal's models, filter and crop sampler, so it is timed on the same work. Run it as
`python -m foveal.tools.bench.baseline JOB PHOTOS OUT DEVICE BATCH_SIZE`.
"""

import csv
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet50
from torchvision.transforms.v2 import RandomCrop
from torchvision.transforms.v2 import functional as transforms

from foveal.pipeline.ops.adaptive_filter import adaptive_filter
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages.crops import RandomCrops
from foveal.runtime.devices import backend_of, find_devices
from foveal.runtime.terminal import progress
from foveal.runtime.threads import core_count
from foveal.runtime.weights import weights_file
from foveal.tools.synthetic import VOTES_NAME
from foveal.train.engine import losses
from foveal.train.models import get_model
from foveal.train.models.base import CROPS
from foveal.train.models.multicolumn import SALIENCY, WHOLE
from foveal.train.models.normalize import Normalize
from foveal.train.settings import Settings

INPUT_SIZE, TORCHRAY_BATCH = Settings.input_size, 64
CPU_SCORING_BATCH = 16
OPTIMIZERS: dict[str, Any] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adamw": torch.optim.AdamW,
}
DETECTORS = {"spectral": "SpectralResidual", "finegrained": "FineGrained"}


@dataclass(frozen=True)
class Setup:
    """The arguments that every job takes."""

    photos: Path
    out: Path
    device: torch.device
    batch_size: int


def open_photo(path: Path) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    image.thumbnail((800, 800), Image.Resampling.LANCZOS)
    return image


def make_crops(image: Image.Image) -> list[Any]:
    photo = Photo(np.asarray(image))
    return [
        photo.at_least(INPUT_SIZE)[y0:y1, x0:x1] for x0, y0, x1, y1 in RandomCrops().boxes(photo)
    ]


def make_view(image: Image.Image, view: str) -> Any:
    if view in CROPS:
        return np.array(RandomCrop(INPUT_SIZE, pad_if_needed=True)(image))
    if view == "center":
        image = transforms.center_crop(image, [INPUT_SIZE, INPUT_SIZE])
    elif view == "padded":
        image = ImageOps.pad(image, (max(image.size),) * 2)
    elif view in SALIENCY:
        detector = getattr(cv2.saliency, f"StaticSaliency{DETECTORS[view]}_create")()
        saliency = detector.computeSaliency(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR))[1]
        image = Image.fromarray((saliency * 255).astype(np.uint8))
    return np.array(image.resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.LANCZOS))


def png(pixels: Any) -> bytes:
    return cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def with_progress(items: Any) -> Iterator[Any]:
    with progress("Baseline", len(items)) as advance:
        for item in items:
            yield item
            advance(1)


class PhotoDataset(Dataset[Any]):
    """Gives `prepare(path, distribution)` for each photo in a folder's table of votes."""

    def __init__(self, folder: Path, prepare: Callable[[Path, Tensor], Any]) -> None:
        with (folder / VOTES_NAME).open() as file:
            rows = list(csv.reader(file))[1:]
        self.paths, self.prepare = [folder / row[0] for row in rows], prepare
        self.votes = torch.tensor([list(map(float, row[2:])) for row in rows])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.prepare(self.paths[index], self.votes[index] / self.votes[index].sum())


class Enhancer:
    """Makes interest maps with TorchRay, and enhanced views from them."""

    def __init__(self, device: torch.device) -> None:
        from torchray.attribution import excitation_backprop as torchray

        resnet = resnet50()
        resnet.load_state_dict(load_file(weights_file("resnet50.tv_in1k")))
        self.normalize = Normalize().to(device)
        self.explain = partial(
            torchray.excitation_backprop,
            torchray.update_resnet(resnet).to(device).eval(),
            target=None,
            saliency_layer="layer3",
            # The top class, without a forward pass of its own.
            get_backward_gradient=lambda logits, _: (
                logits == logits.amax(1, keepdim=True)
            ).float(),
        )

    def __call__(self, resized: Tensor) -> tuple[Tensor, Tensor]:
        interest = self.explain(self.normalize(resized))[:, 0].detach()
        return interest, adaptive_filter(resized, interest, neighbours=8, brightness=2)


def _encoded_views(views: Sequence[str], path: Path, _votes: Tensor) -> Any:
    """A photo's `resized` view, and its WebDataset sample so far."""
    image = open_photo(path)
    images = {view: make_view(image, view) for view in views if view not in CROPS}
    if len(images) < len(views):
        images.update(zip(CROPS, make_crops(image), strict=True))
    sample = {f"{view}.png": png(pixels) for view, pixels in images.items()}
    return images["resized"], sample | {"__key__": path.stem, "photo.jpg": path.read_bytes()}


def build(views: Sequence[str], setup: Setup) -> None:
    """Write these views, `interest` and `enhanced` of every photo to one tar."""
    from webdataset import TarWriter

    photos = PhotoDataset(setup.photos, partial(_encoded_views, views))
    enhance = Enhancer(setup.device)
    loader = DataLoader(photos, TORCHRAY_BATCH, num_workers=core_count())
    with TarWriter(str(setup.out / "views.tar")) as tar, ThreadPoolExecutor(core_count()) as pool:
        for resized, samples in with_progress(loader):
            outputs = enhance(resized.to(setup.device))
            interest, enhanced = (tensor.cpu().numpy() for tensor in outputs)
            for row, encoded in enumerate(pool.map(png, enhanced)):
                sample = {name: values[row] for name, values in samples.items()}
                tar.write(sample | {"interest.npy": interest[row], "enhanced.png": encoded})


def _resized_sample(path: Path, _votes: Tensor) -> Any:
    return {"__key__": path.stem, "resized.png": png(make_view(open_photo(path), "resized"))}


def build_resized(setup: Setup) -> None:
    """Write `resized` alone to one tar. Unlike Foveal, it keeps no copy of the photo."""
    from webdataset import TarWriter

    photos = PhotoDataset(setup.photos, _resized_sample)
    with TarWriter(str(setup.out / "views.tar")) as tar:
        for sample in with_progress(DataLoader(photos, None, num_workers=core_count())):
            tar.write(sample)


def _sample_views(columns: Sequence[Sequence[str]], path: Path, votes: Tensor) -> Any:
    """One random view for each column, and the photo's votes."""
    image = open_photo(path)
    views = [np.atleast_3d(make_view(image, random.choice(column))) for column in columns]
    return [np.broadcast_to(view, (INPUT_SIZE, INPUT_SIZE, 3)).copy() for view in views], votes


def train(name: str, epochs: int | None, setup: Setup) -> None:
    """Train in eager fp32. FF-VEN reads `resized`, as if `enhanced` had been saved for it."""
    model_class = get_model(name)
    model = model_class(Settings(name, backbone="vgg16"), 2 if model_class.is_classifier else 10)
    model.load_pretrained()
    model.to(setup.device)
    columns = model.columns if model_class.is_classifier else [["resized"]]
    photos = PhotoDataset(setup.photos, partial(_sample_views, columns))
    loader = DataLoader(
        photos,
        setup.batch_size,
        shuffle=True,
        num_workers=core_count(),
        pin_memory=backend_of(setup.device).pins_memory,
        persistent_workers=True,
    )
    for phase in model.phases():
        model.requires_grad_(False)
        trained = nn.ModuleList([model.head, *phase.unfrozen]).requires_grad_(True).parameters()
        optimizer = OPTIMIZERS[phase.optimizer](trained, phase.lr, weight_decay=phase.weight_decay)
        for _ in range(epochs or phase.epochs):
            for batches, votes in with_progress(loader):
                images = (batch.to(setup.device, non_blocking=True) for batch in batches)
                logits = model([model.encode(n, batch) for n, batch in enumerate(images)])
                votes = votes.to(setup.device, non_blocking=True)
                if model_class.is_classifier:
                    loss = nn.functional.cross_entropy(logits, (votes.argmax(1) > 5).long())
                else:
                    loss = losses.emd(logits, votes).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    torch.save(model.state_dict(), setup.out / f"{name}.pt")


def train_chain(setup: Setup) -> None:
    """Train the triple-column model, after the models that it starts from."""
    for name in *get_model("triple-column").parents, "triple-column":
        train(name, None, setup)


def _resized(path: Path, _votes: Tensor) -> Any:
    return make_view(open_photo(path), "resized")


def score(name: str, setup: Setup) -> None:
    """Score the photos in batches: in fp32 on a CPU, and under autocast on a GPU."""
    model = get_model(name)(Settings(name), 10)
    model.load_pretrained()
    model.to(setup.device).eval()
    backend = backend_of(setup.device)
    enhance = Enhancer(setup.device) if "enhanced" in model.inputs else None
    loader = DataLoader(
        PhotoDataset(setup.photos, _resized),
        TORCHRAY_BATCH if backend.is_accelerator else CPU_SCORING_BATCH,
        num_workers=core_count(),
        pin_memory=backend.pins_memory,
    )
    for resized in with_progress(loader):
        images = resized.to(setup.device, non_blocking=True)
        images = enhance(images)[1] if enhance else images
        with torch.no_grad(), torch.autocast(setup.device.type, enabled=backend.is_accelerator):
            print(model([model.encode(0, images)]).softmax(dim=1).tolist())


JOBS: dict[str, Callable[[Setup], object]] = {
    "build": partial(build, (*WHOLE, *CROPS, *SALIENCY)),
    "build-ffven": partial(build, ("resized",)),
    "build-camera": build_resized,
    "train-ffven": partial(train, "ffven", 1),
    "train-triple": train_chain,
    "score": partial(score, "ffven"),
    "score-siglip": partial(score, "siglip"),
}

if __name__ == "__main__":
    job, folder, out, device, batch_size = sys.argv[1:]
    Path(out).mkdir()
    cv2.setNumThreads(1)  # The loader's workers already fill the cores.
    JOBS[job](Setup(Path(folder), Path(out), find_devices(device)[0], int(batch_size)))
