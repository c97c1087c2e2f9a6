"""Which edits change the identity of a user's code, and which do not."""

import shutil
import sys
from pathlib import Path

import pytest

from foveal.runtime import plugins
from tests.own_code import as_a_new_process, edit

FILES = {
    "my_code.py": '''"""A docstring."""
import math
from functools import cache

import my_whole
from my_helper import near
from my_package import exported

SCALE = 1
TABLE = {}
TABLE["key"] = 2
UNUSED = math.sqrt(3)


def register(function):
    TABLE[function.__name__] = function


@register
def registered():
    return 4


@cache
def unrelated():
    import my_unrelated
    return 5


def loss(x):
    """Another."""
    from my_package.late import late
    import my_spread.inner.deep
    return f"{TABLE['key']:>{SCALE}}", near(x), exported(), late(), my_whole.WHOLE, math.pi


if __name__ == "__main__":
    print(6)
''',
    "my_helper.py": "import my_patch\ndef near(x): return 7\ndef far(): return 8\n",
    "my_patch.py": "import math\nmath.foveal_test = 9\ndel math.foveal_test\n",
    "my_whole.py": "from my_star import *\nWHOLE = 10\n",
    "my_star.py": "STAR = 11\n",
    "my_unrelated.py": "print(12)\n",
    "my_package/__init__.py": "from .first import exported\n",
    "my_package/first.py": "def exported(): return 13\n",
    "my_package/late.py": (
        "from importlib import import_module\nfrom . import second\n"
        "def late(): return second.SECOND, import_module('my_named')\n"
    ),
    "my_package/second.py": "SECOND = 14\n",
    "my_named.py": "NAMED = 15\n",
    "my_spread/inner/deep.py": "DEEP = 16\n",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, source in FILES.items():
        (file := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    monkeypatch.chdir(tmp_path / "code")


def identity(typed="my_code:loss", also=()):
    with as_a_new_process():
        path = plugins.supply(typed)
        for module in also:
            plugins.supply(module)
        return plugins.identity("loss", path)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("my_code.py", "SCALE = 1", "SCALE = 1.0"),
        ("my_code.py", "SCALE = 1", "SCALE = 1\nSCALE += 1"),
        ("my_code.py", "SCALE = 1", "SCALE = 1\nif True:\n    SCALE = 0"),
        ("my_code.py", '"] = 2', '"] = 0'),
        ("my_code.py", "UNUSED =", "OLD = TABLE.pop('key')\nUNUSED ="),
        ("my_code.py", "return 4", "return 0"),
        ("my_code.py", "import math", "import cmath as math"),
        ("my_code.py", "import near", "import far as near"),
        ("my_helper.py", "7", "0"),
        ("my_patch.py", "9", "0"),
        ("my_whole.py", "10", "0"),
        ("my_star.py", "11", "0"),
        ("my_package/first.py", "13", "0"),
        ("my_package/second.py", "14", "0"),
        ("my_named.py", "15", "0"),
        ("my_spread/inner/deep.py", "16", "0"),
        ("my_spread/inner/deep.py", "16", "!"),
    ],
)
def test_an_edit_that_the_code_can_reach_counts(file, old, new):
    before = identity()
    edit(file, old, new)
    assert identity() != before


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("my_code.py", "A docstring", "Other words"),
        ("my_code.py", '"""Another."""', "# A comment."),
        ("my_code.py", "near(x)", "near(\r\n        (x),\r\n    )"),
        ("my_code.py", "import cache", "import cache, partial\nimport json"),
        ("my_code.py", "sqrt(3)", "sqrt(0)"),
        ("my_code.py", "return 5", "return 0"),
        ("my_code.py", "print(6)", "print(0)"),
        ("my_helper.py", "8", "0"),
        ("my_unrelated.py", "12", "0"),
    ],
)
def test_comments_layout_and_unrelated_definitions_do_not_count(file, old, new):
    before = identity()
    edit(file, old, new)
    assert identity() == before


def test_every_definition_counts_for_code_that_looks_them_up_by_name():
    edit("my_code.py", "math.pi", "globals()[x]")
    before = identity()
    edit("my_code.py", "return 5", "return 0")
    assert identity() != before


def test_the_identity_depends_on_no_folder_other_import_or_version_of_python(tmp_path):
    shutil.copytree(".", tmp_path / "elsewhere")
    assert identity() == identity(also=["my_unrelated", "my_package.late", "my_named"])
    assert identity() == identity(f"{tmp_path}/elsewhere/my_code.py:loss")
    assert identity().digest == "2ea39fff412924b0"  # Checkpoints and stores hold such digests.


def test_an_installed_package_has_the_identity_of_its_source_and_libraries_do_not_count(
    tmp_path, monkeypatch
):
    edit("my_package/first.py", "def exported():", "def exported(): import my_library;")
    before = identity("my_package:exported")
    installed = Path(shutil.move("my_package", tmp_path / "site-packages/my_package")).parent
    (installed / "my_library.py").write_text("print(1)")
    monkeypatch.setattr(sys, "path", [*sys.path, str(installed)])
    assert identity("my_package:exported") == before


def test_a_command_keeps_the_identity_of_the_code_that_it_imported():
    with as_a_new_process():
        before = plugins.identity("loss", plugins.supply("my_code:loss"))
        edit("my_helper.py", "7", "0")
        assert plugins.identity("loss", "my_code:loss") == before


def test_a_comment_accepts_one_edit_and_no_later_one():
    first = identity().digest
    for old, new in ("7", "3 + 4"), ("3 + 4", "4 + 3"):
        before = identity().digests[0]
        edit("my_helper.py", old, new)
        assert first not in identity().digests
        edit(
            "my_code.py",
            "SCALE = 1",
            f"{identity().how_to_accept(before).split('`')[1]}\nSCALE = 1",
        )
        assert identity().digest == first
