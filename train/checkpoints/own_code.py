"""Notices when a user's own model or loss has been edited since a run recorded it."""

import ast
import inspect
import sys
from pathlib import Path
from types import ModuleType

from foveal.runtime import plugins
from foveal.shards.recipe import digest

OLD_DIGEST_LENGTH = 32  # That of an identity is shorter.


def advice_on_edit(kind: str, name: str, own_code: dict[str, str]) -> str | None:
    """How to go on if this model or loss differs from a run's `own_code`, and otherwise None."""
    if not (recorded := own_code.get(name)):
        return None
    identity = plugins.identity(kind, name)
    is_old = len(recorded) == OLD_DIGEST_LENGTH
    if recorded in identity.digests or (is_old and recorded == _old_digest(kind, name)):
        return None
    return identity.how_to_accept(recorded)


def _old_digest(kind: str, name: str) -> str:
    """The digest by which earlier runs know their model and loss. It covers only one file."""
    found = plugins.find(kind, name, None)
    if kind == "model" or getattr(found, "__qualname__", "").isidentifier():
        return _digest_in(inspect.getmodule(found), found.__name__)
    # A lambda, a closure, a partial or an nn.Module is known only by what it is assigned to.
    module, _, variable = plugins.entry_points(kind).get(name, name).partition(":")
    return _digest_in(sys.modules[module], variable)


def _digest_in(module: ModuleType | None, name: str) -> str:
    file = Path(getattr(module, "__file__", None) or "")
    has_source = file.suffix == ".py" and file.is_file()
    statements = ast.parse(file.read_bytes()).body if has_source else []
    needed, used = {name}, list[ast.stmt]()
    while more := [s for s in statements if s not in used and _defined_by(s) & needed]:
        used += more
        needed.update(*map(_names_in, more))
    return digest(sorted(map(ast.unparse, used)))


def _defined_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return {name}
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
            return _names_in(target)
    return set()


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
