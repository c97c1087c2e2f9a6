"""The digest by which earlier runs know their model and loss. It covers only one file."""

import ast
import inspect
import sys
from pathlib import Path
from types import ModuleType

from foveal.runtime import plugins
from foveal.shards.recipe import digest

OLD_DIGEST_LENGTH = 32  # That of an identity is shorter.


def old_digest(kind: str, name: str) -> str:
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
