"""`foveal score`: scores photos and data sets, and prints or writes the results."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

from foveal.pipeline.stages.config import Stages
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.devices import find_devices, prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.outputs import check_may_write
from foveal.runtime.terminal import progress, say, warn
from foveal.runtime.text import pluralize
from foveal.tools.score.arguments import load_model
from foveal.tools.score.cluster import Request, score_on_cluster
from foveal.tools.score.inputs import InputFile, Inputs
from foveal.tools.score.journal import Journal, Rows, open_journal, to_rows
from foveal.tools.score.output import Output
from foveal.tools.score.samples import score_sources
from foveal.tools.score_files.groups import find_groups
from foveal.tools.score_files.row import Score
from foveal.tools.score_files.writer import EXCEL_ROWS, Columns
from foveal.tools.scorer.scorer import Scorer, model_id
from foveal.train.builtin import DESCRIPTIONS
from foveal.train.models import model_class

FILES_FOR_ONE_GPU = 2000  # One GPU scores this many before workers for the others have started.


def score_photos(
    inputs: Inputs,
    run: Path | None,
    builtin: str | None,
    precision: str,
    compute: Compute,
    output: Output,
    cache: bool | None = None,
) -> None:
    """Score photos with `run`, or else a built-in model, and write the results."""
    _check_output(output, inputs, run)
    checkpoint = load_model(run, builtin)
    by_default = not inputs.has_containers and output.format != "table"
    groups = by_default if output.groups is None else output.groups
    builtin, card, features = checkpoint.builtin, checkpoint.card, output.features
    columns = Columns(card.task.output_names, builtin, inputs.is_data_set, groups, features)
    cache = not inputs.has_containers if cache is None else cache
    scorer = None
    if not _needs_workers(compute, inputs):
        prepare(device := find_devices(compute.device)[0])
        scorer = Scorer(checkpoint, device, precision, cache=cache)
    if builtin:
        say(f"Scoring with the built-in model `{builtin}` ({DESCRIPTIONS[builtin]}).")
    else:
        say(f"Scoring with the run {run} ({card.settings.model}).")

    sources = inputs.sources(report=True)
    if scorer and not (output.is_ranked or output.file or groups):
        _print_as_scored(score_sources(scorer, sources, groups), output, columns)
        return
    identity = scorer.model_id if scorer else model_id(checkpoint)
    with open_journal(output.file, (groups, identity, precision, features)) as journal:
        sources = journal.unfinished(sources)
        if scorer:
            _fill(journal, [to_rows(score_sources(scorer, sources, groups, features))])
        else:
            # These ask for any of the user's own code that is missing, and note it for the workers.
            model_class(card.settings)
            Stages.configure(card.recipe)
            folder = run.absolute() if run and not builtin else None
            request = Request(folder, builtin, identity, precision, groups, features, cache)
            with closing(score_on_cluster(request, sources, compute)) as tasks:
                _fill(journal, tasks)
        _summarize(outcomes := journal.outcomes(), columns)
        output.check_fits(outcomes.total())
        names = find_groups(journal.scores()) if groups else None
        output.write(journal.scores(sort=output.is_ranked, top=output.top, groups=names), columns)


def _check_output(output: Output, inputs: Inputs, run: Path | None) -> None:
    if output.file:
        paths = map(Path, chain(inputs.data_sets, (source.path for source in inputs.sources())))
        check_may_write(output.file, output.overwrite, chain([run] if run else [], paths))
    if output.format == "xlsx" and not inputs.has_containers:
        output.check_fits(sum(1 for _ in islice(inputs.sources(), EXCEL_ROWS)))


def _needs_workers(compute: Compute, inputs: Inputs) -> bool:
    if compute.scheduler or compute.workers_per_gpu:
        return True
    if len(find_devices(compute.device)) == 1:
        return False
    first = list(islice(inputs.sources(), FILES_FOR_ONE_GPU))
    return len(first) == FILES_FOR_ONE_GPU or sum(source.is_container for source in first) > 1


def _print_as_scored(
    results: Iterable[tuple[InputFile, Score | None]], output: Output, columns: Columns
) -> None:
    outcomes = Counter[str | None]()

    def scores() -> Iterator[Score]:
        for source, score in results:
            if score:
                outcomes[score.error] += 1
                _name_if_skipped(source, score.error)
                yield score

    output.write(scores(), columns)
    _summarize(outcomes, columns)


def _fill(journal: Journal, tasks: Iterable[Rows]) -> None:
    def reported(rows: Rows) -> Rows:
        for source, row in rows:
            if row:
                advance(1)
                _name_if_skipped(source, row.error)
            yield source, row

    with progress("Scoring", None) as advance:
        for rows in tasks:
            journal.add(reported(rows))


def _summarize(outcomes: Counter[str | None], columns: Columns) -> None:
    """Count the errors. It is an error to have no score."""
    errors = Counter({reason: count for reason, count in outcomes.items() if reason})
    if errors and columns.data_set:
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in errors.most_common())
        warn(f"could not score {pluralize(errors.total(), 'sample')} ({reasons}).")
    elif errors:
        say(f"Skipped {pluralize(errors.total(), 'file')}.")
    if not outcomes[None]:
        raise FovealError("Found no photo that could be scored.")


def _name_if_skipped(source: InputFile, error: str | None) -> None:
    """A container's bad samples are too many to name, and have rows."""
    if error and not source.is_container:
        warn(f"skipped {source.path}: {error}.")
