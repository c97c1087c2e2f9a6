"""`foveal score`: scores files and folders, and prints or writes the results."""

import os
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from foveal.runtime.devices import find_devices, prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.files import atomic_write
from foveal.runtime.outputs import check_may_write
from foveal.runtime.terminal import progress, say, show, warn
from foveal.runtime.text import pluralize
from foveal.tools.scoring.arguments import load_model
from foveal.tools.scoring.formats import EXCEL_ROWS, TEXT_FORMATS, Columns, write_scores
from foveal.tools.scoring.journal import Journal
from foveal.tools.scoring.preprocess import expand
from foveal.tools.scoring.score import Score
from foveal.tools.scoring.scorer import Scorer
from foveal.train.builtin import DESCRIPTIONS

JOURNAL_SUFFIX = ".foveal-progress"


@dataclass(frozen=True)
class Output:
    """The options that say which scores to write, how and where."""

    format: str
    sort: bool
    top: int | None
    file: Path | None
    overwrite: bool


def score_photos(
    run: Path | None,
    inputs: Sequence[Path],
    output: Output,
    device_name: str,
    builtin: str | None = None,
) -> None:
    """Score photos with `run`, or else a built-in model, and write the results.

    Scores that are sorted or saved go through a journal.
    """
    if output.file:
        check_may_write(output.file, output.overwrite, chain([run] if run else [], expand(inputs)))
    if not any(map(os.path.exists, inputs)):
        raise FovealError(f"There is no file or folder {inputs[0]}.")
    if output.format == "xlsx":
        _check_fits_excel(inputs, output.top)
    checkpoint, device = load_model(run, builtin), find_devices(device_name)[0]
    prepare(device)
    scorer = Scorer(checkpoint, device)
    if name := checkpoint.builtin:
        say(f"Scoring with the built-in model `{name}` ({DESCRIPTIONS[name]}).")
    else:
        say(f"Scoring with the run {run} ({checkpoint.card.settings.model}).")
    paths = map(str, expand(inputs, report=True))
    sort = output.sort or output.top is not None
    if not (sort or output.file):
        _write(scorer, readable_scores(scorer, paths), output)
        return

    journal_path = None
    if output.file:
        journal_path = output.file.with_name(f".{output.file.name}{JOURNAL_SUFFIX}")
        if journal_path.exists():
            say(f"Resuming {output.file}.")
    try:
        with closing(Journal(journal_path, checkpoint.digest())) as journal:
            with progress("Scoring", None) as advance:
                for score in readable_scores(scorer, journal.unscored(paths), advance):
                    journal.add(score)
            _write(scorer, journal.scores(sort=sort, top=output.top), output)
    except sqlite3.Error as error:
        where = journal_path or "a temporary file"
        raise FovealError(f"Cannot keep scores in {where}: {error}.") from None
    if journal_path:
        journal_path.unlink()


def _check_fits_excel(inputs: Sequence[Path], top: int | None) -> None:
    limit = EXCEL_ROWS - 1  # One row is the header.
    if (top is None or top > limit) and next(islice(expand(inputs), limit, None), None):
        raise FovealError(
            f"An Excel sheet holds {limit:,} photos, and there are more. "
            f"Give --out a .parquet or .csv file, or add --top {limit}."
        )


def readable_scores(
    scorer: Scorer, paths: Iterable[str], advance: Callable[[int], None] = lambda _: None
) -> Iterator[Score]:
    """Yield the scores of the files that can be read, and name the others on stderr."""
    skipped = 0
    for score in scorer.stream(paths):
        advance(1)
        if score.error:
            skipped += 1
            warn(f"skipped {score.path}: {score.error}.")
        else:
            yield score
    if skipped:
        say(f"Skipped {pluralize(skipped, 'file')}.")


def _write(scorer: Scorer, scores: Iterator[Score], output: Output) -> None:
    """Write to the output file, or else to stdout. It is an error to have no scores."""
    first = next(scores, None)
    if first is None:
        raise FovealError("Found no photo that could be scored.")
    scores, columns = chain([first], scores), Columns(scorer.card.task.output_names, scorer.builtin)
    if output.file:
        with atomic_write(output.file) as file:
            write_scores(scores, columns, output.format, file)
        say(f"Wrote {output.file}.")
        return
    pieces = TEXT_FORMATS[output.format](scores, columns)
    if output.format == "csv" and sys.stdout.isatty():
        for row in pieces:  # CSV keeps control characters, which a terminal would obey.
            show(row.removesuffix("\r\n"))
    else:
        for piece in pieces:
            print(piece, end="", flush=True)
