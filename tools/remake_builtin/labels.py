"""The labels of the built-in heads, from 0 to 100. NaN marks a picture that a head leaves out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from foveal.shards.labels import Floats, Rows
from foveal.tools.remake_builtin.pictures import Rated, Synthetic
from foveal.tools.remake_builtin.subjects import siglip_direction
from foveal.tools.remake_builtin.synthetic import FAULTS
from foveal.train.models.ridge.regression import fit_ridge

TEXT_POINTS = 3  # For each standard deviation of a picture's likeness to the better phrases.
# The ratings put fine portraits below fine landscapes. The bonus grows between these two ratings,
# since lifting poor pictures of people as well would cost twice as much accuracy.
PEOPLE_POINTS, PEOPLE_RATINGS = 17, (45, 60)


@dataclass(frozen=True)
class Pictures:
    """The rated pictures and then the synthetic ones, with a row of `features` for each."""

    rated: Sequence[Rated]
    synthetic: Sequence[Synthetic]
    features: Floats
    widths: Sequence[int]

    @cached_property
    def originals(self) -> Rows:
        """The row that each synthetic picture was made from."""
        rows = {picture.photo: row for row, picture in enumerate(self.rated)}
        return np.array([rows[picture.original] for picture in self.synthetic])

    @property
    def ratings(self) -> Floats:
        return np.array([float(picture.score) for picture in self.rated])

    def beauty(self) -> Floats:
        """The ratings, corrected for unpleasant subjects and for people."""
        flags = np.array([float(picture.people or "nan") for picture in self.rated])
        is_person = self._filled_in(flags).clip(0, 1)
        bonus = is_person * np.interp(self.ratings, PEOPLE_RATINGS, (0, PEOPLE_POINTS))
        embeddings = self.features[: len(self.rated), -self.widths[-1] :]
        likeness = embeddings @ siglip_direction() / np.linalg.norm(embeddings, axis=1)
        text = TEXT_POINTS * (likeness - likeness.mean()) / likeness.std()
        return self._with_synthetic(self.ratings + bonus + text, "beauty")

    def measured(self, live: Mapping[str, float]) -> Floats:
        """People's ratings of quality, for the rated pictures that are LIVE's."""
        return np.array([live.get(picture.photo, np.nan) for picture in self.rated])

    def quality(self, live: Mapping[str, float]) -> Floats:
        """LIVE's ratings, and estimates from them for the originals of synthetic pictures."""
        labels = self.measured(live)
        labels[self.originals] = self._filled_in(labels)[self.originals]
        return self._with_synthetic(labels, "quality")

    def _filled_in(self, labels: Floats) -> Floats:
        """The rated pictures' labels, with a ridge regression's estimate in place of each NaN."""
        features, known = self.features[: len(labels)], ~np.isnan(labels)
        ridge = fit_ridge(features[known], labels[known], self.widths)
        estimates = (features - ridge.mean) / ridge.scale @ ridge.weight + ridge.bias
        return np.where(known, labels, estimates)

    def _with_synthetic(self, labels: Floats, head: str) -> Floats:
        factors = [getattr(FAULTS[picture.fault], head) for picture in self.synthetic]
        return np.concatenate([labels, labels[self.originals] * factors]).clip(0, 100)
