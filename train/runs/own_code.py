"""Digests of a user's own model and loss, by which a run notices that they were edited."""

import ast
import inspect
import sys
from pathlib import Path
from types import ModuleType

from foveal.runtime import plugins
from foveal.shards.recipe import digest
from foveal.train.engine.losses import LOSSES
from foveal.train.models import MODELS, get_model
from foveal.train.settings import Settings


def own_code_digests(settings: Settings) -> dict[str, str]:
    """The digest of the run's model and of its loss, by name, if they are the user's."""
    own = {}
    if settings.model not in MODELS:
        own[settings.model] = code_digest(get_model(settings.model))
    if settings.loss and settings.loss not in LOSSES:
        own[settings.loss] = _loss_digest(settings.loss)
    return own


def _loss_digest(name: str) -> str:
    loss = plugins.find("loss", name, None)
    if getattr(loss, "__qualname__", "").isidentifier():
        return code_digest(loss)
    # A lambda, a closure, a partial or an nn.Module is known only by what it is assigned to.
    module, _, variable = plugins.entry_points("loss").get(name, name).partition(":")
    return _digest_in(sys.modules[module], variable)


def code_digest(definition: object) -> str:
    """A digest of a class or a function, with the definitions in its file that it uses.

    Comments, layout and the rest of the file do not count, so a user can add another model to it.
    """
    return _digest_in(inspect.getmodule(definition), getattr(definition, "__name__", ""))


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
