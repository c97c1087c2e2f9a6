"""`foveal score`: scores photos and data sets, and prints or writes the results."""

import sqlite3
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from foveal.pipeline.stages.config import Stages
from foveal.runtime.devices import find_devices, prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.files import atomic_write
from foveal.runtime.outputs import check_may_write
from foveal.runtime.terminal import progress, say, show, warn
from foveal.runtime.text import pluralize
from foveal.tools.score.arguments import load_model
from foveal.tools.score.inputs import Inputs, Source, open_inputs
from foveal.tools.score.journal import Journal, Rows, to_rows
from foveal.tools.score.samples import score_sources
from foveal.tools.score_files.groups import find_groups
from foveal.tools.score_files.row import Score
from foveal.tools.score_files.writer import EXCEL_ROWS, TEXT_FORMATS, Columns, write_scores
from foveal.tools.scorer.scorer import Scorer, model_id
from foveal.train.builtin import DESCRIPTIONS
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.models import model_class

JOURNAL_SUFFIX = ".foveal-progress"
FILES_FOR_ONE_GPU = 2000  # One GPU scores this many before workers for the others have started.


@dataclass(frozen=True)
class Output:
    """The options that say which scores to write, how and where."""

    format: str
    sort: bool
    top: int | None
    file: Path | None
    overwrite: bool
    groups: bool | None = None  # By default for photo files, except in a table.


@dataclass(frozen=True)
class Options:
    """The options that say how to read the samples, and where to score them."""

    image_column: str | None = None
    scheduler: str | None = None
    workers_per_gpu: int | None = None
    precision: str = "auto"


def score_photos(
    run: Path | None,
    arguments: Sequence[str | Path],
    output: Output,
    device_name: str,
    builtin: str | None = None,
    options: Options = Options(),
) -> None:
    """Score photos with `run`, or else a built-in model, and write the results."""
    if options.scheduler and options.workers_per_gpu:
        raise FovealError("--workers-per-gpu does not apply with --scheduler. Leave it out.")
    with open_inputs(arguments) as inputs:
        if output.file:
            paths = map(Path, chain(inputs.data_sets, (source.path for source in inputs.sources())))
            check_may_write(output.file, output.overwrite, chain([run] if run else [], paths))
        if output.format == "xlsx" and not inputs.has_containers:
            _check_fits_excel(sum(1 for _ in islice(inputs.sources(), EXCEL_ROWS)), output.top)
        checkpoint = load_model(run, builtin)
        if name := checkpoint.builtin:
            description = f"the built-in model `{name}` ({DESCRIPTIONS[name]})"
        else:
            description = f"the run {run} ({checkpoint.card.settings.model})"
        _Scoring(run, checkpoint, inputs, output, device_name, options).start(description)


class _Scoring:
    """One command's work. Scores go through a journal, unless they can be printed as they come."""

    def __init__(
        self,
        run: Path | None,
        checkpoint: Checkpoint,
        inputs: Inputs,
        output: Output,
        device_name: str,
        options: Options,
    ) -> None:
        self.run, self.checkpoint, self.inputs = run, checkpoint, inputs
        self.output, self.device_name, self.options = output, device_name, options
        groups = output.groups
        if groups is None:
            groups = not inputs.has_containers and output.format != "table"
        ratings = checkpoint.card.task.output_names
        self.columns = Columns(ratings, checkpoint.builtin, inputs.is_data_set, groups)
        self.sort = output.sort or output.top is not None

    def start(self, description: str) -> None:
        scorer = None if self._needs_workers() else self._scorer()
        say(f"Scoring with {description}.")
        if scorer and not (self.sort or self.output.file or self.columns.groups):
            self._print_as_scored(scorer)
            return
        path = None
        if file := self.output.file:
            path = file.with_name(f".{file.name}{JOURNAL_SUFFIX}")
            if path.exists():
                say(f"Resuming {file}.")
        model = scorer.model_id if scorer else model_id(self.checkpoint)
        settings = self.options.image_column, self.columns.groups, model, self.options.precision
        try:
            with closing(Journal(path, settings)) as journal:
                self._fill(journal, scorer)
                self._write_journal(journal)
        except sqlite3.Error as error:
            where = path or "a temporary file"
            raise FovealError(f"Cannot keep scores in {where}: {error}.") from None
        if path:
            path.unlink()

    def _needs_workers(self) -> bool:
        if self.options.scheduler or self.options.workers_per_gpu:
            return True
        if len(find_devices(self.device_name)) == 1:
            return False
        first = list(islice(self.inputs.sources(), FILES_FOR_ONE_GPU))
        return len(first) == FILES_FOR_ONE_GPU or sum(s.is_container for s in first) > 1

    def _scorer(self) -> Scorer:
        prepare(device := find_devices(self.device_name)[0])
        return Scorer(self.checkpoint, device, self.options.precision)

    def _score(
        self, scorer: Scorer, sources: Iterable[Source]
    ) -> Iterator[tuple[Source, Score | None]]:
        return score_sources(scorer, sources, self.options.image_column, self.columns.groups)

    def _print_as_scored(self, scorer: Scorer) -> None:
        outcomes = Counter[str | None]()

        def scores() -> Iterator[Score]:
            for source, score in self._score(scorer, self.inputs.sources(report=True)):
                if score:
                    outcomes[score.error] += 1
                    _name_if_skipped(source, score.error)
                    yield score

        self._write(scores())
        self._summarize(outcomes)

    def _fill(self, journal: Journal, scorer: Scorer | None) -> None:
        """Score what the journal lacks, here or on workers."""
        sources = journal.unfinished(self.inputs.sources(report=True))
        tasks = self._score_here(scorer, sources) if scorer else self._score_on_workers(sources)

        def reported(rows: Rows) -> Rows:
            for source, row in rows:
                if row:
                    advance(1)
                    _name_if_skipped(source, row.error)
                yield source, row

        with progress("Scoring", None) as advance, closing(tasks):
            for rows in tasks:
                journal.add(reported(rows))

    def _score_here(self, scorer: Scorer, sources: Iterable[Source]) -> Generator[Rows]:
        yield to_rows(self._score(scorer, sources))

    def _score_on_workers(self, sources: Iterable[Source]) -> Generator[Rows]:
        # Imported here, since Dask is slow to import.
        from foveal.tools.score.cluster import Request, score_on_cluster

        checkpoint, options = self.checkpoint, self.options
        # These ask for any of the user's own code that is missing, and note it for the workers.
        model_class(checkpoint.card.settings)
        Stages.configure(checkpoint.card.recipe)
        run = self.run.absolute() if self.run and not checkpoint.builtin else None
        request = Request(
            run,
            checkpoint.builtin,
            model_id(checkpoint),
            options.precision,
            options.image_column,
            self.columns.groups,
        )
        return score_on_cluster(
            request, sources, self.device_name, options.scheduler, options.workers_per_gpu
        )

    def _write_journal(self, journal: Journal) -> None:
        self._summarize(outcomes := journal.outcomes())
        if self.output.format == "xlsx":
            _check_fits_excel(outcomes.total(), self.output.top)
        groups = find_groups(journal.scores()) if self.columns.groups else None
        self._write(journal.scores(sort=self.sort, top=self.output.top, groups=groups))

    def _summarize(self, outcomes: Counter[str | None]) -> None:
        """Count the errors. It is an error to have no score."""
        errors = Counter({reason: count for reason, count in outcomes.items() if reason})
        if errors and self.columns.data_set:
            reasons = "; ".join(f"{reason}: {count:,}" for reason, count in errors.most_common())
            warn(f"could not score {pluralize(errors.total(), 'sample')} ({reasons}).")
        elif errors:
            say(f"Skipped {pluralize(errors.total(), 'file')}.")
        if not outcomes[None]:
            raise FovealError("Found no photo that could be scored.")

    def _write(self, scores: Iterator[Score]) -> None:
        """Write to the output file, or else to stdout. With no rows, nothing is written."""
        output, columns = self.output, self.columns
        if output.top or not columns.data_set:
            scores = (score for score in scores if not score.error)
        if (first := next(scores, None)) is None:
            return
        scores = chain([first], scores)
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


def _check_fits_excel(rows: int, top: int | None) -> None:
    limit = EXCEL_ROWS - 1  # One row is the header.
    if min(rows, top or rows) > limit:
        raise FovealError(
            f"An Excel sheet holds {limit:,} photos, and there are more. "
            f"Give --out a .parquet or .csv file, or add --top {limit}."
        )


def _name_if_skipped(source: Source, error: str | None) -> None:
    """A container's bad samples are too many to name, and have rows."""
    if error and not source.is_container:
        warn(f"skipped {source.path}: {error}.")
