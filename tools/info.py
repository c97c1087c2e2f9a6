"""`foveal info`: what a checkpoint is, what it was trained on, and how well it did."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from foveal.runtime.commands import PATH, json_option
from foveal.runtime.text import command, pluralize
from foveal.train.builtin import COMBINED
from foveal.train.schedule import RIDGE

Description = dict[str, Any]

# The settings that no other line covers.
OPTIONS = ("seed", "batch_size", "max_steps", "loss", "augment", "warmup_steps", "dropout", "tap")


@click.command()
@click.argument("run", type=PATH, default=COMBINED)
@json_option
def info(run: Path, as_json: bool) -> None:
    """Show what RUN is, what it was trained on and how well it did.

    RUN is a run's folder, a checkpoint file, or a built-in model: builtin, which is the default,
    beauty, quality or fast. Nothing is downloaded, and none of the model's code is run.
    """
    from foveal.runtime.terminal import show, show_json
    from foveal.train.runs.description import describe

    about = describe(run)
    if as_json:
        show_json(about)
        return
    for title, text in _facts(about):
        show(f"{title:<13}{text}")
    show("")
    _show_results(about, run)
    for terms in about["terms"].values():
        for line in "", *terms.partition("\n\n")[0].splitlines():
            show(line)
    if about["terms"]:
        show("--json gives the terms in full.")


def _facts(about: Description) -> Iterator[tuple[str, str]]:
    """The title and text of each line."""
    if about["builtin"]:
        yield "Built-in", f"{about['builtin']}: {about['about']}"
    backbone = about["backbone"]
    yield "Model", about["model"] + (f", on {backbone}" if backbone not in (None, "none") else "")
    yield "Reads", f"{', '.join(about['views'])}, at {about['input_size']} px"
    answer = f"the probability of high ({about['high']}), from " if about["is_classifier"] else ""
    yield "Predicts", answer + about["scale"]
    for path in about["needs_code"]:
        module, is_import_path, _ = path.partition(":")
        fix = f"add {command('--plugin', module)}" if is_import_path else "install its package"
        yield "Needs code", f"{path}. If you trust it, {fix} to use the model"
    for origin in about["pretrained"]:
        revision = f" at {origin['revision'][:8]}" if origin["revision"] else ""
        yield "Pretrained", f"{origin['repository'] or origin['name']}{revision}"
    if about["init"]:
        yield "Started from", about["init"]

    photos = pluralize(about["photos"]["train"], "photo")
    if about["dataset"]:
        yield "Trained on", f"{photos} of the data set {about['dataset']}"
        counts = ", ".join(f"{count:,} {split}" for split, count in about["photos"].items())
        yield "Splits", f"{counts} ({about['protocol']})"
    else:
        yield "Trained on", photos
    yield from _training(about)
    environment = about["environment"]
    libraries = (
        f"{name} {environment[name]}" for name in ("foveal", "torch") if name in environment
    )
    yield "Made with", f"{', '.join(libraries)}, on {environment.get('device')}"


def _training(about: Description) -> Iterator[tuple[str, str]]:
    phases = about["schedule"][about["model"]]
    for number, phase in enumerate(phases):
        name = f"{phase['name']}: " if phase["name"] != "all" else ""
        how = f"{pluralize(phase['epochs'], 'epoch')} of {phase['optimizer']} at {phase['lr']:g}"
        if phase["optimizer"] == RIDGE:
            how = "ridge regression"
        yield "" if number else "Schedule", name + how
    if any(phase["optimizer"] != RIDGE for phase in phases):
        chosen = {name: about["settings"].get(name) for name in OPTIONS}
        chosen["augment"] = ",".join(chosen["augment"] or ())
        options = (f"{n.replace('_', ' ')} {v}" for n, v in chosen.items() if v or n == "seed")
        yield "Settings", ", ".join(options)
    weights = about["digest"]
    if epoch := about["epoch"]:
        phase = f" of {epoch['phase']}" if epoch["phase"] != "all" else ""
        weights += f", from epoch {epoch['number']}{phase} (step {epoch['step']:,})"
    yield "Weights", weights + (". The run is unfinished" if about["finished"] is False else "")


def _show_results(about: Description, run: Path) -> None:
    """A table of the recorded figures, with what they were measured on."""
    from foveal.runtime.terminal import show, show_table
    from foveal.train.metrics import TITLES

    columns: dict[str, dict[str, float | None]] = {}
    for name, part in (about["heads"] or {"": about}).items():
        own = {
            f"validation ({part['photos']['val']:,})": part["validation"],
            f"cross-validation ({part['photos']['train']:,})": part["cross_validation"],
        }
        columns |= {f"{name} {title}".strip(): values for title, values in own.items() if values}
    if not columns:
        show("The checkpoint records no figures for these weights.")
    else:
        if about["constant"] and not about["heads"]:
            title, values = next(iter(columns.items()))
            columns = {title: values, "constant answer": about["constant"]} | columns
        rows = (
            [title, *("-" if (v := c.get(name)) is None else f"{v:.3f}" for c in columns.values())]
            for name, title in TITLES.items()
            if any(column.get(name) is not None for column in columns.values())
        )
        show_table(["metric", *columns], rows)
        show("")
    if about["validation"] and about["epoch"]["step"] > 1:
        show("Figures from validation can be a little high, if it chose the best epoch.")
    evaluate = command("train", "evaluate", run, "--shards", "DIR")
    show(f"For held-out figures with intervals, run: {evaluate}")
