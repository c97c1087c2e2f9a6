"""Digests of a user's own model and loss, by which a run notices that they were edited."""

import ast
import inspect
from pathlib import Path

from foveal.runtime import plugins
from foveal.shards.recipe import digest
from foveal.train.engine.losses import LOSSES
from foveal.train.models import MODELS, get_model
from foveal.train.settings import Settings


def own_code_digests(settings: Settings) -> dict[str, str]:
    """The digest of the run's model and of its loss, by name, if they are the user's."""
    own: dict[str, object] = {}
    if settings.model not in MODELS:
        own[settings.model] = get_model(settings.model)
    if settings.loss and settings.loss not in LOSSES:
        own[settings.loss] = plugins.find("loss", settings.loss, None)
    return {name: code_digest(definition) for name, definition in own.items()}


def code_digest(definition: object) -> str:
    """A digest of a class or a function, with the definitions in its file that it uses.

    Comments, layout and the rest of the file do not count, so a user can add another model to it.
    """
    file = Path(getattr(inspect.getmodule(definition), "__file__", None) or "")
    has_source = file.suffix == ".py" and file.is_file()
    statements = ast.parse(file.read_bytes()).body if has_source else []
    needed, used = {getattr(definition, "__name__", "")}, list[ast.stmt]()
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
