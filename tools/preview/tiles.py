"""Draws a photo and its views as tiles, for the preview page and the demo's contact sheet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from foveal.pipeline.ops.adaptive_filter import spread_interest
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages.config import Stages
from foveal.pipeline.stages.crops import centre_box
from foveal.shards.codec import Array
from foveal.shards.recipe import INGEST, PHOTO
from foveal.shards.store import Store
from foveal.train.models.inputs import model_input, views_of

BOX_COLOURS = {"center": "#ffffff", "crop0": "#ff5c5c", "crop1": "#ffd23f", "crop2": "#3bceff"}
EXPLANATIONS = {
    "photo": "At working size, with a box for each crop",
    "resized": "The whole photo, warped to a square",
    "padded": "The whole photo, on a black square",
    "center": "A crop from the middle",
    **dict.fromkeys(("crop0", "crop1", "crop2"), "A crop from a random place"),
    "spectral": "Bright where a region stands out",
    "finegrained": "Bright where a detail stands out",
    "interest": "Bright where ResNet50 finds the subject",
    "enhanced": "Sharpened on the subject, blurred elsewhere",
}
CAPTION_HEIGHT = 26
TILE, GAP = 224, 6


@dataclass(frozen=True)
class PhotoViews:
    """A photo, the name to show it under, and its views.

    `inputs` are what a model reads of them, if only that is to be shown.
    """

    box_colours: ClassVar = BOX_COLOURS

    name: str
    photo: Photo
    views: dict[str, Array]
    inputs: Sequence[str] | None = None

    def tiles(self) -> dict[str, Image.Image]:
        """The photo with its crop boxes, then each view that is a picture."""
        if self.inputs:
            views = {name: model_input(name, self.views.__getitem__) for name in self.inputs}
        else:
            views = self.views
        tiles = {"photo": self._with_boxes(views_of((tuple(views),)))}
        for view, array in views.items():
            if view == "interest":
                tiles[view] = self._heat_map(array)
            elif array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in ((), (3,)):
                tiles[view] = Image.fromarray(array)
        return tiles

    @staticmethod
    def explain(name: str) -> str:
        """What a tile shows. A model's input may be a view that others weight."""
        view, *weights = name.split("*")
        explanation = EXPLANATIONS.get(view, "Made by a stage of your own")
        return ", times ".join((explanation, *weights))

    def _with_boxes(self, views: Sequence[str]) -> Image.Image:
        image = self.photo.image.copy()
        draw, width = ImageDraw.Draw(image), max(2, max(image.size) // 70)
        for view in (view for view in BOX_COLOURS if view in views):
            side = len(self.views[view])
            is_centre = view == "center"
            box = centre_box(self.photo, side) if is_centre else self.views["boxes"][int(view[-1])]
            # A photo that is smaller than a crop is enlarged first.
            left, top, right, bottom = np.multiply(box, min(1, min(image.size) / side)).tolist()
            corners = left, top, max(left, right - 1), max(top, bottom - 1)
            draw.rectangle(corners, outline=BOX_COLOURS[view], width=width)
        return image

    def _heat_map(self, raw: Array) -> Image.Image:
        """The interest map in colour, over the photo in grey."""
        interest = spread_interest(torch.from_numpy(raw)[None], TILE)[0, 0].numpy()
        heat = Image.fromarray(colormaps["inferno"](interest, bytes=True)[..., :3])
        grey = self.photo.image.resize((TILE, TILE)).convert("L").convert("RGB")
        return Image.blend(grey, heat, 0.65)


def read_photo_views(
    store: Store, ids: Sequence[str], inputs: Sequence[str] | None = None
) -> list[PhotoViews]:
    """Read these photos from a store, with a model's `inputs`, or else every view that is fresh."""
    recipe = store.manifest.recipe
    if inputs is None:
        stale = {s for shard in store.shards for s in shard.unfinished(list(recipe.stages))}
        stages = [stage for stage in recipe.stages if stage not in stale]
    else:  # Whole stages, since a crop's box is a view of its own.
        stages = list(dict.fromkeys(map(recipe.writer_of, views_of((tuple(inputs),)))))
    views = [view for stage in stages for view in recipe.stages[stage].writes if view != PHOTO]
    reader = store.reader([PHOTO, *views])
    ingest = Stages.configure({INGEST: recipe.parameters[INGEST]}).ingest
    rows = {photo_id: row for row, photo_id in enumerate(reader.labels.ids)}
    return [
        PhotoViews(
            photo_id,
            ingest.from_stored(reader.read(PHOTO, rows[photo_id]).tobytes()),
            {view: reader.read(view, rows[photo_id]) for view in views},
            inputs,
        )
        for photo_id in ids
    ]


def contact_sheet(photo_views: Sequence[PhotoViews]) -> Image.Image:
    """A row of captioned tiles for each photo."""
    rows = [item.tiles() for item in photo_views]
    step = TILE + GAP
    size = GAP + step * len(rows[0]), CAPTION_HEIGHT + step * len(rows)
    sheet = Image.new("RGB", size, "#16171b")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(22)
    for column, view in enumerate(rows[0]):
        left = GAP + column * step
        draw.text((left, 0), view, fill=BOX_COLOURS.get(view, "#c8cad2"), font=font)
        for row, tiles in enumerate(rows):
            tile = tiles[view]
            tile.thumbnail((TILE, TILE))
            top = CAPTION_HEIGHT + row * step
            sheet.paste(tile, (left + (TILE - tile.width) // 2, top + (TILE - tile.height) // 2))
    return sheet
