"""A user's folder that holds the examples of docs/extending.md, and commands to run in it."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from foveal.runtime import plugins
from tests.samples import call

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def write_examples(folder):
    """Each block of Python starts with its file's name."""
    for block in blocks("python"):
        (folder / block.split()[1]).write_text(block)


@contextmanager
def as_a_new_process():
    """Afterwards, this process has forgotten the user's modules."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        patch.setattr(sys, "dont_write_bytecode", True)  # Python misses edits within a second.
        patch.setattr(plugins, "_sources", {})
        patch.setattr(plugins, "supplied", {})
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.startswith("my_")]:
                del sys.modules[name]


def invoke(line, ok=True):
    """Run a command in this process. Returns its output, or its one line of error."""
    with as_a_new_process():
        result = call(*line.split(), ok=ok)
    if ok:
        return result.output
    error = result.stderr.splitlines()[-1]
    assert error.startswith("Error: ")
    return error


def edit(file, old, new):
    source = Path(file).read_text()
    assert old in source
    Path(file).write_text(source.replace(old, new))
