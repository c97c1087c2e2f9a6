"""Scores as text, a piece at a time, so that no format needs them all at once."""

import json
from collections.abc import Callable, Iterable, Iterator

from foveal.runtime.text import as_csv, printable
from foveal.tools.scorer import Score
from foveal.train.task import Task

DIGITS = 4
BARS = " ▁▂▃▄▅▆▇█"


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, DIGITS)


def _figures(score: Score) -> dict[str, object]:
    figures = {"score": score.score, "spread": score.spread, "percentile": score.percentile}
    return {"path": score.path} | {name: _rounded(value) for name, value in figures.items()}


def _table(scores: Iterable[Score], task: Task) -> Iterator[str]:
    def cell(value: float | None, digits: int, width: int) -> str:
        return ("-" if value is None else f"{value:.{digits}f}").rjust(width)

    width = max(task.outputs, len("votes"))
    yield f"  score  spread  percentile  {'votes':{width}}  path\n"
    for score in scores:
        shares = score.distribution or ()
        bars = "".join(BARS[round(share / max(shares) * (len(BARS) - 1))] for share in shares)
        figures = cell(score.score, 3, 7) + cell(score.spread, 2, 8) + cell(score.percentile, 0, 12)
        yield f"{figures}  {bars:{width}}  {printable(str(score.path))}\n"


def _csv(scores: Iterable[Score], task: Task) -> Iterator[str]:
    yield as_csv([[*_figures(Score(None)), *(f"p_{name}" for name in task.output_names)]])
    for score in scores:
        yield as_csv([[*_figures(score).values(), *map(_rounded, score.distribution or ())]])


def _json(scores: Iterable[Score], task: Task) -> Iterator[str]:
    for number, score in enumerate(scores):
        row = _figures(score) | {"distribution": list(map(_rounded, score.distribution or ()))}
        yield (",\n" if number else "[\n") + json.dumps(row)
    yield "\n]\n"


FORMATS: dict[str, Callable[[Iterable[Score], Task], Iterator[str]]] = {
    "table": _table,
    "csv": _csv,
    "json": _json,
}
