"""Measures each row of a paper's table, and lays the table out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from foveal.shards.store import Store
from foveal.tools.reproduce import papers
from foveal.tools.reproduce.experiments import Experiments
from foveal.train.data.task import most_voted
from foveal.train.evaluation.markup import figure, markdown_table
from foveal.train.evaluation.results import Results
from foveal.train.evaluation.statistics import estimate
from foveal.train.metrics import TITLES, Metrics
from foveal.train.models import get_model
from foveal.train.settings import Settings

COLUMN_TITLES = TITLES | {"train_accuracy": "Training accuracy"}
CSV_HEADER = ("row", "column", "value", "low", "high", "seed_sd", "published")
COUNTED_MODELS = ("ffven", "vgg16", "random-vgg16")


@dataclass(frozen=True)
class Cell:
    """A measured value, its bootstrap interval and spread over seeds, and the paper's value."""

    value: float | None = None
    interval: Sequence[float] | None = None
    seed_sd: float | None = None
    published: float | None = None

    def __str__(self) -> str:
        parts = [] if self.value is None else [figure(self.value, self.seed_sd, self.interval)]
        if self.published is not None:
            parts.append(f"*{self.published:,}*")
        return " ".join(parts) or "-"


@dataclass(frozen=True)
class ResultTable:
    """Cells by row and column."""

    number: str
    title: str
    rows: dict[str, dict[str, Cell]]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for cells in self.rows.values() for column in cells))

    def markdown(self, paper: str) -> str:
        rows = [
            [title, *(str(cells.get(column, Cell())) for column in self.columns)]
            for title, cells in self.rows.items()
        ]
        return f"## {paper}, {self.title}\n\n" + markdown_table(["", *self.columns], rows)

    def csv_rows(self) -> list[list[object]]:
        rows: list[list[object]] = [[*CSV_HEADER]]
        for title, cells in self.rows.items():
            for column, cell in cells.items():
                low, high = cell.interval or (None, None)
                rows.append([title, column, cell.value, low, high, cell.seed_sd, cell.published])
        return rows


def measure_table(
    table: papers.Table, experiments: Experiments, dataset: str | None
) -> ResultTable:
    """Measure the rows that have a model, and quote the paper's figures for `dataset`."""
    lines: dict[str, dict[str, Cell]] = {}
    constant: Metrics = {}
    for row in table.rows:
        published = row.published.get(dataset or "", {})
        label, cells = row.title, {}
        if row.model and (seeds := experiments.results(row.model, "test")):
            if row.part is None:
                constant = seeds.constant()
            elif parts := list(seeds.slices().items()):
                label, photos = parts[row.part]
                seeds = seeds.take(photos)
            cells = _measure(seeds)
            if "train_accuracy" in table.metrics and (
                trained := experiments.results(row.model, "train")
            ):
                cells["train_accuracy"] = Cell(trained.metrics()["accuracy"])
        elif row.model:
            label += " (no weights)"
        elif not published:
            continue
        lines[label] = {"Photos": cells.get("n", Cell())} | {
            COLUMN_TITLES[m]: replace(cells.get(m, Cell()), published=published.get(m))
            for m in table.metrics
        }
    if constant:
        lines["Constant answer"] = {COLUMN_TITLES[m]: Cell(constant.get(m)) for m in table.metrics}
    return ResultTable(table.number, table.title, lines)


def _measure(seeds: Results) -> dict[str, Cell]:
    """Each metric, averaged over the seeds."""
    cells = {"n": Cell(len(seeds.labels))}
    if len(seeds.labels):
        found = estimate(seeds)
        cells |= {n: Cell(found[n], found["intervals"][n], found["sd"][n]) for n in TITLES}
    return cells


def parameter_table(outputs: int) -> ResultTable:
    """The FF-VEN paper's Table 9, for models with this many outputs."""

    def count(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    rows = {}
    for name in COUNTED_MODELS:
        model = get_model(name)(Settings(name), outputs)
        rows[name] = {
            "Convolutions": Cell(count(model) - count(model.head)),
            "Head": Cell(count(model.head)),
            "Total": Cell(count(model), published=papers.PARAMETERS.get(name)),
        }
    for name, published in papers.PARAMETERS.items():
        rows.setdefault(name, {"Total": Cell(published=published)})
    return ResultTable("9", "Table 9: parameters", rows)


def most_voted_table(store: Store, dataset: str | None) -> ResultTable:
    """The multi-column paper's Table 2: how many photos have each rating as their most voted."""
    labels, ratings = store.reader([]).labels, store.manifest.scale.ratings
    counts = np.bincount(most_voted(labels)[labels.has_votes] - 1, minlength=len(ratings)).tolist()
    published = papers.MOST_VOTED_ON_AVA if dataset == "ava" else [None] * len(ratings)
    cells = {
        f"{r:g}": Cell(n, published=p) for r, n, p in zip(ratings, counts, published, strict=True)
    }
    return ResultTable("2", "Table 2: most-voted rating", {"Photos": cells})
