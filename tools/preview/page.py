"""What a preview shows, and its HTML."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from foveal.runtime.text import pluralize, printable
from foveal.tools.preview.gallery import Gallery
from foveal.tools.preview.thumbnails import data_url

if TYPE_CHECKING:  # These import torch, which a page of saved scores does not need.
    from foveal.tools.preview.evaluation import Evaluation
    from foveal.tools.preview.tiles import PhotoViews

FOLDER = Path(__file__).parent
SCRIPTS = ("choices.js", "gallery.js")


@dataclass(frozen=True)
class Page:
    """The content of a preview. Its fields are the variables of page.html."""

    title: str
    summary: str
    photo_views: Sequence[PhotoViews] = ()
    evaluation: Evaluation | None = None
    gallery: Gallery | None = None

    def html(self) -> bytes:
        environment = Environment(
            loader=FileSystemLoader(FOLDER),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {
            "data_url": data_url,
            "printable": printable,
            "pluralize": pluralize,
            "thousands": "{:,}".format,
        }
        script = "".join((FOLDER / name).read_text("utf-8") for name in SCRIPTS)
        # The page's policy lets no script run but the one with this digest.
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        template = environment.get_template("page.html")
        return template.render(vars(self), script=script, digest=digest).encode()
