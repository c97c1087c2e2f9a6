"""What a preview shows, and its HTML."""

from __future__ import annotations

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
            loader=FileSystemLoader(Path(__file__).parent),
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
        return environment.get_template("page.html").render(vars(self)).encode()
