"""Trains the runs that a paper's tables lack, and writes its report."""

from itertools import chain
from typing import Any

from foveal.runtime.files import write_csv, write_if_changed
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.terminal import show, show_table
from foveal.shards.status import status_of
from foveal.tools.reproduce import papers
from foveal.tools.reproduce.experiments import Experiments
from foveal.tools.reproduce.tables import measure_table, most_voted_table, parameter_table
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


def reproduce(experiments: Experiments, which: str, backbone: str, *, only_plan: bool) -> None:
    """Train the unfinished runs of the paper `which`, or of "both", and write the tables."""
    chosen = {k: v for k, v in papers.measured_tables(backbone).items() if which in (k, "both")}
    models = {
        paper: [row.model for table in tables for row in table.rows if row.model]
        for paper, tables in chosen.items()
    }
    store, folder = experiments.store, experiments.folder
    check_output_folder(folder, LEGEND_NAME)
    plan = experiments.plan(chain.from_iterable(models.values()))
    if only_plan:
        rows = ([experiments.run_dir(run), status] for run, status in plan.items())
        show_table(["run", "state"], rows)
        return

    folder.mkdir(parents=True, exist_ok=True)
    write_if_changed(folder / LEGEND_NAME, LEGEND.encode())
    for run, status in plan.items():
        if status != RunStatus.FINISHED:
            experiments.train(run)

    dataset = papers.papers_dataset(status_of(store))
    for paper, measured in chosen.items():
        tables = [measure_table(table, experiments, dataset) for table in measured]
        if paper == "ffven":
            tables.append(parameter_table(len(store.manifest.scale.ratings)))
        else:
            tables.insert(0, most_voted_table(store, dataset))
        sections = [_method(experiments, models[paper][0]), LEGEND]
        for table in tables:
            write_csv(folder / f"{paper}-table-{table.number}.csv", table.csv_rows())
            sections.append(table.markdown(papers.NAMES[paper]))
        write_if_changed(folder / f"{paper}.md", "\n".join(sections).encode())
        show(f"Wrote {folder / paper}.md, and a CSV file for each of its tables.")


def _method(experiments: Experiments, model: dict[str, Any]) -> str:
    """The report's opening section: seeds, options, splits, label rule and environment."""
    defaults = vars(Settings())
    changed = {k: v for k, v in vars(experiments.shared).items() if v != defaults[k]}
    facts = {
        "Seeds": ", ".join(map(str, experiments.seeds)),
        "Options": " ".join(f"{option_name(k)} {v}" for k, v in changed.items()) or "the defaults",
    }
    if runs := experiments.predictions(model, "test"):
        run = runs[0]
        environment = ", ".join(f"{k} {v}" for k, v in run.card.environment.items())
        facts |= {"Splits": run.protocol, "High": run.card.task.rule, "Trained with": environment}
    return "# Results\n\n" + "".join(f"- {name}: {fact}\n" for name, fact in facts.items())
