"""Options and error handling for all three commands. It imports little, so --help is quick."""

import io
import re
import signal
import sys
from collections.abc import Callable
from functools import reduce, wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import click
from click.shell_completion import CompletionItem

from foveal.runtime import plugins
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.errors import FovealError
from foveal.runtime.process import own_process
from foveal.runtime.storage import Url, locate, on_disk, without_credentials
from foveal.runtime.text import printable

Decorator = Callable[[Any], Any]

# How Python, torch and CUDA's libraries word it.
OUT_OF_MEMORY_PATTERN = re.compile("MemoryError|out of memory|ALLOC_FAILED")
OUT_OF_MEMORY = "Out of memory. Free some, lower any --batch-size, or choose another --device."
GPU_BUSY_PATTERN = "busy or unavailable"
EXCLUSIVE_MODE = (
    "The GPU is busy: in exclusive mode it takes only one process. Stop any other program on it, "
    "and build with --workers-per-gpu 1, or on your own cluster start one worker for each GPU."
)


class LocationType(click.Path):
    """A path or, if `remote`, also a URL. `click.Path` would take `s3:` for a folder's name."""

    def __init__(self, *, remote: bool) -> None:
        super().__init__(path_type=Path)
        self.remote = remote

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            location = locate(value)
            if self.remote and isinstance(location, Url):
                return location
            return super().convert(on_disk(location), param, ctx)
        except FovealError as error:
            self.fail(str(error), param, ctx)


PATH = LocationType(remote=False)
PATH_OR_URL = LocationType(remote=True)


def _supply_plugins(ctx: click.Context, _option: object, targets: tuple[str, ...]) -> None:
    if not ctx.resilient_parsing:
        for target in targets:
            plugins.supply(target)


PLUGIN_OPTION = click.Option(
    ["--plugin"],
    multiple=True,
    metavar="MODULE",
    envvar=plugins.VARIABLE,
    expose_value=False,
    callback=_supply_plugins,
    help="Import your own models, stages or losses from this module or .py file.",
)


class Commands(click.Group):
    """A group whose commands all take --plugin, and fail with one line and no traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["context_settings"] = {"help_option_names": ["-h", "--help"], "show_default": True}
        super().__init__(*args, **kwargs)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = super().get_command(ctx, cmd_name)
        if command and PLUGIN_OPTION not in command.params:
            command.params.append(PLUGIN_OPTION)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        own_process()
        if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would write a code page, and \r\r\n.
            sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors, newline="")
        ctx.call_on_close(plugins.supplied.clear)
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            message = without_credentials(" ".join(error.format_message().split()))
            raise click.UsageError(printable(message)) from None
        except BrokenPipeError:
            raise  # click ends quietly when `head` stops reading.
        except (FovealError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None
        except (MemoryError, RuntimeError) as error:
            if GPU_BUSY_PATTERN in str(error):
                raise click.ClickException(EXCLUSIVE_MODE) from None
            if not OUT_OF_MEMORY_PATTERN.search(repr(error)):
                raise
            raise click.ClickException(OUT_OF_MEMORY) from None
        except KeyboardInterrupt:
            click.echo("Stopped. What was finished is kept.", err=True)
            ctx.exit(128 + signal.SIGINT)


def option_group(*options: Decorator) -> Decorator:
    """Combine click options into one decorator."""
    return lambda command: reduce(lambda cmd, option: option(cmd), reversed(options), command)


def comma_separated(
    _ctx: click.Context, _option: object, text: str | None
) -> tuple[str, ...] | None:
    """A click callback that splits `a,b` into its distinct names."""
    return None if text is None else tuple(dict.fromkeys(part.strip() for part in text.split(",")))


class NameIn(click.types.StringParamType):
    """A name from the table at `module:TABLE`, which is imported only for help or completion.

    The user's own code can stand in its place: an entry point, or an import path that is imported.
    """

    def __init__(self, table: str) -> None:
        self.table = table

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        is_completing = ctx and ctx.resilient_parsing
        return plugins.supply(value) if ":" in value and not is_completing else value

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(resolve_name(self.table))}|MODULE:NAME]"

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(n) for n in resolve_name(self.table) if n.startswith(incomplete)]


def _checked_device(ctx: click.Context, _option: object, name: str) -> str:
    """Refuse a missing GPU early, unless the work runs on a remote cluster."""
    runs_on_cluster = isinstance(ctx.params.get("scheduler"), str)
    if name not in ("auto", "cpu") and not runs_on_cluster:
        from foveal.runtime.devices import find_devices

        find_devices(name)
    return name


shards_option = click.option(
    "--shards", type=PATH_OR_URL, required=True, help="The folder of shards, or its s3:// URL."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
device_option = click.option(
    "--device", default="auto", callback=_checked_device, help="auto, cpu, cuda or cuda:N."
)
scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    is_eager=True,  # The check of --device reads it.
    help="Run on this Dask cluster, such as tcp://head:8786.  [default: on this machine]",
)
workers_option = click.option(
    "--workers-per-gpu",
    type=click.IntRange(min=1),
    help="Use 1 for a GPU in exclusive mode.  [default: as many as fit]",
)


def compute_options(*, remote: bool = True, per_gpu: bool = True) -> Decorator:
    """--device, --workers-per-gpu and --scheduler, which reach a command as one `compute`."""

    def decorate(command: Callable[..., Any]) -> Any:
        @wraps(command)
        def with_compute(
            device: str,
            scheduler: str | None = None,
            workers_per_gpu: int | None = None,
            **options: Any,
        ) -> Any:
            return command(compute=Compute(device, scheduler, workers_per_gpu), **options)

        decorated = scheduler_option(with_compute) if remote else with_compute
        return device_option(workers_option(decorated) if per_gpu else decorated)

    return decorate
