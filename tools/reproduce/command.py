"""Trains the runs that a paper's tables lack, and writes its report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from foveal.runtime.files import write_csv, write_if_changed
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.terminal import show, show_table
from foveal.shards.status import status_of
from foveal.tools.reproduce import papers
from foveal.tools.reproduce.experiments import Experiments
from foveal.tools.reproduce.tables import Results, ResultTable, most_voted_table, parameter_table
from foveal.train.runs.directory import RunStatus
from foveal.train.settings import Settings, option_name

LEGEND_NAME = "reading-the-tables.md"
LEGEND = """\
Each figure is measured on the test split, and is the mean over the seeds. After it come `±` the
standard deviation between seeds, if there are several, and a 95% bootstrap interval over photos.
Figures in *italics* are the papers' own, and may rest on other splits. Apart from sizes of models,
they appear only for the papers' data sets. A constant answer is the commoner class, or the
training set's mean distribution.
"""


@dataclass(frozen=True)
class Paper:
    """The rows whose models a paper needs trained, and a function that makes its tables."""

    rows: list[papers.Row]
    tables: Callable[[Results], Iterator[ResultTable]]


def _ffven() -> Paper:
    measured = {
        "4-5": ("Tables 4 and 5: the model", papers.HEADLINE),
        "6": ("Table 6: ablations", papers.ABLATIONS),
        "7": ("Table 7: by mean score", papers.SLICES),
        "8": ("Table 8: the shallow tap", papers.TAPS),
    }

    def tables(results: Results) -> Iterator[ResultTable]:
        for number, (title, rows) in measured.items():
            name = f"ffven-table-{number}"
            yield results.table(name, f"FF-VEN, {title}", rows, papers.FFVEN_METRICS)
        yield parameter_table(len(results.experiments.store.manifest.scale.ratings))

    return Paper([row for _, rows in measured.values() for row in rows], tables)


def _multicolumn(backbone: str) -> Paper:
    rows = papers.column_rows(backbone)
    metrics = ("accuracy", "balanced_accuracy")

    def tables(results: Results) -> Iterator[ResultTable]:
        yield most_voted_table(results.experiments.store, results.dataset)
        title = "Multi-column, Table 3: architectures"
        yield results.table("multicolumn-table-3", title, rows, ("train_accuracy", *metrics))
        title = "Multi-column, Table 4: against earlier work"
        compared = [rows[-1], *papers.EARLIER_COLUMN_WORK]
        yield results.table("multicolumn-table-4", title, compared, metrics)

    return Paper(rows, tables)


def reproduce(experiments: Experiments, which: str, backbone: str, *, only_plan: bool) -> None:
    """Train the unfinished runs of the paper `which`, or of "both", and write the tables."""
    chosen = {"ffven": _ffven(), "multicolumn": _multicolumn(backbone)}
    chosen = {name: paper for name, paper in chosen.items() if which in (name, "both")}
    folder = experiments.folder
    check_output_folder(folder, LEGEND_NAME)
    plan = experiments.plan(
        row.model for paper in chosen.values() for row in paper.rows if row.model
    )
    if only_plan:
        rows = ([experiments.run_dir(run), status] for run, status in plan.items())
        show_table(["run", "state"], rows)
        return

    folder.mkdir(parents=True, exist_ok=True)
    write_if_changed(folder / LEGEND_NAME, LEGEND.encode())
    for run, status in plan.items():
        if status != RunStatus.FINISHED:
            experiments.train(run)

    results = Results(experiments, papers.papers_dataset(status_of(experiments.store)))
    for name, paper in chosen.items():
        tables = list(paper.tables(results))
        for table in tables:
            write_csv(folder / f"{table.name}.csv", table.csv_rows())
        sections = [_method(experiments, paper), LEGEND, *(table.markdown() for table in tables)]
        write_if_changed(folder / f"{name}.md", "\n".join(sections).encode())
        show(f"Wrote {folder / name}.md, and a CSV file for each of its tables.")


def _method(experiments: Experiments, paper: Paper) -> str:
    """The report's opening section: seeds, options, splits, label rule and environment."""
    first = next(row.model for row in paper.rows if row.model)
    defaults = vars(Settings())
    changed = {k: v for k, v in vars(experiments.shared).items() if v != defaults[k]}
    facts = {
        "Seeds": ", ".join(map(str, experiments.seeds)),
        "Options": " ".join(f"{option_name(k)} {v}" for k, v in changed.items()) or "the defaults",
    }
    for run in experiments.predictions(first, "test")[:1]:
        environment = ", ".join(f"{k} {v}" for k, v in run.card.environment.items())
        facts |= {"Splits": run.protocol, "High": run.card.task.rule, "Trained with": environment}
    return "# Results\n\n" + "".join(f"- {name}: {fact}\n" for name, fact in facts.items())
