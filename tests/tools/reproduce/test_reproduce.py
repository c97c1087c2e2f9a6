import csv
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from foveal.tools.cli import main
from foveal.tools.reproduce import papers
from foveal.tools.reproduce.command import reproduce
from foveal.tools.reproduce.experiments import Experiments
from foveal.tools.reproduce.tables import measure_table, most_voted_table, parameter_table
from foveal.train.evaluation.predictions import predict
from foveal.train.settings import Settings
from tests.samples import times


@pytest.mark.parametrize(
    ("dataset", "read", "stored", "expected"),
    [
        ("ava", 255_530, 255_508, "ava"),
        ("ava", 255_530, 1_000, None),
        ("photonet", 20_278, 16_663, "photonet"),
        ("photonet", 576, 576, None),
        ("folder", 255_530, 255_530, None),
    ],
)
def test_only_the_whole_of_a_papers_data_set_gets_its_figures(dataset, read, stored, expected):
    assert (
        papers.papers_dataset(SimpleNamespace(dataset=dataset, read=read, stored=stored))
        == expected
    )


def test_parameters_are_counted_against_table_9():
    row = parameter_table(10).markdown("").splitlines()[4]
    assert row == "| ffven | 14,714,688 | 377,868 | 15,092,556 *14,700,000* |"


@pytest.mark.slow
def test_the_plan_lists_each_run_once_and_writes_nothing(store, tmp_path):
    words = "--shards", store.folder, "--out", tmp_path / "out", "--seeds=0,1", "--paper=ffven"
    assert (
        CliRunner().invoke(main, ["reproduce", *map(str, words), "--plan"]).stdout.count("to train")
        == 2 * 9
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_tables_hold_the_runs_figures_and_only_what_is_missing_is_trained(
    store, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no weights"))
    out = tmp_path / "out"

    def experiments(*seeds):
        return Experiments(store, out, Settings(max_steps=1, batch_size=4), seeds, "cpu")

    reproduce(experiments(0), "multicolumn", "vgg19", only_plan=False)
    before = times(out / "runs")
    reproduce(experiments(0, 1), "multicolumn", "vgg19", only_plan=False)
    finished = {name: time for name, time in before.items() if "alexnet" in name}
    assert finished and finished.items() <= times(out / "runs").items()

    with (out / "multicolumn-table-3.csv").open() as file:
        cells = {(row["row"], row["column"]): row for row in csv.DictReader(file)}
    runs = sorted(out.glob("runs/double-column-alexnet/*"))
    first, second = (predict(run, store, ["test"]).outcomes.metrics()["accuracy"] for run in runs)
    cell = cells["AlexNet double column", "Accuracy"]
    assert float(cell["value"]) == pytest.approx((first + second) / 2)
    assert float(cell["seed_sd"]) == pytest.approx(abs(first - second) / 2**0.5)
    assert not any(cell["published"] for cell in cells.values())
    assert "| VGG19 triple column (no weights) | - |" in (out / "multicolumn.md").read_text()

    rows = [papers.column_rows("vgg19")[0], *papers.EARLIER_COLUMN_WORK]
    text = measure_table(papers.Table("", "", rows, ["accuracy"]), experiments(0), "ava").markdown(
        ""
    )
    assert "*0.6164* |" in text and "| BDN | - | *0.7808* |" in text
    assert sum(cell.value for cell in most_voted_table(store, None).rows["Photos"].values()) == 20


@pytest.mark.slow
def test_table_7_slices_the_test_photos_by_mean_score(store, tmp_path):
    experiments = Experiments(store, tmp_path, Settings(max_steps=1, batch_size=2), [0], "cpu")
    experiments.train(*experiments.runs_of(papers.FFVEN))
    rows = measure_table(papers.Table("", "", papers.SLICES), experiments, None).rows
    photos = {name: cells["Photos"].value for name, cells in rows.items()}
    assert photos == {"[1, 2.33)": 2, "[2.33, 3.67)": 0, "[3.67, 5]": 2}
