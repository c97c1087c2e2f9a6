"""`foveal demo`: builds, trains and evaluates on sample photos with synthetic votes."""

from pathlib import Path

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.report import show_summary
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.files import write_if_changed
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.terminal import say, show
from foveal.shards.status import status_of
from foveal.tools.preview.tiles import contact_sheet, read_photo_views
from foveal.tools.synthetic import VOTES_NAME, write_demo_photos
from foveal.train.evaluation.predictions import predict
from foveal.train.evaluation.report import show_evaluation
from foveal.train.evaluation.statistics import evaluate
from foveal.train.runs.launch import train
from foveal.train.settings import Settings

NOTICE_NAME = "about-this-demo.txt"
SETTINGS = Settings("mobilenet")


def run_demo(out: Path, compute: Compute) -> None:
    """Write the photos, their shards, a contact sheet of views and a trained run into `out`."""
    check_output_folder(out, NOTICE_NAME)
    out.mkdir(parents=True, exist_ok=True)
    notice = "The demo's votes are synthetic: they follow from how much each photo was degraded."
    write_if_changed(out / NOTICE_NAME, f"{notice}\n".encode())
    say(notice)
    write_demo_photos(out / "photos")

    source = DatasetSpec("folder", out / "photos", [out / VOTES_NAME])
    store = build_shards(source, out / "shards", compute=compute)
    show_summary(status_of(store))
    clean = [f"{subject}/blur-000.jpg" for subject in ("astronaut", "chelsea", "coffee")]
    contact_sheet(read_photo_views(store, clean)).save(out / "views.png")

    train(store, SETTINGS, out / "run", device=compute.device)
    show_evaluation(evaluate(predict(out / "run", store, ["test"], compute.device)))
    show(f"These figures are for synthetic votes, not taste. The views are in {out / 'views.png'}.")
