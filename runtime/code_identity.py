"""The identity of a user's model, stage or loss: a digest of the source that it can reach.

The source is read and never run, so the result does not depend on what has been imported. A
definition counts if the code names it. So does every statement that could change one.
"""

import ast
import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType

INSTALLED = ("site-packages", "dist-packages")
# Never the user's code, even where they are installed from a checkout.
LIBRARIES = {"foveal", "torch", "torchvision", "timm", "numpy", *sys.stdlib_module_names}
# Code that uses one of these can reach a definition without naming it.
DYNAMIC_FUNCTIONS = {"globals", "eval", "exec"}
DYNAMIC_ATTRIBUTES = {"__subclasses__", "__init_subclass__", "__getattr__"}
EVERYTHING = "*"
SAME_AS = re.compile(rb"# foveal: (\w+) is the same as (\w+)")


@dataclass(frozen=True)
class Identity:
    """The digest of some code, and then those of earlier code that the user says is the same."""

    digests: tuple[str, ...]
    module: str

    @property
    def digest(self) -> str:
        """The one to record. It stays as it was after an edit that the user calls harmless."""
        return self.digests[-1]

    def how_to_accept(self, recorded: str) -> str:
        return (
            "If the edit changes no result, add the comment "
            f"`# foveal: {self.digests[0]} is the same as {recorded}` to the module {self.module}."
        )


def identify(module: ModuleType, name: str) -> Identity:
    """The identity of what a module defines or imports as `name`, from the files as they are."""
    file = Path(vars(module).get("__file__") or "")
    modules = _OwnModules(module.__name__, file)
    needed = defaultdict(set, {module.__name__: {name}})
    waiting, used = {module.__name__}, {}
    while waiting:
        if source := modules.source(owner := waiting.pop()):
            used[owner] = source.used_by(needed[owner])
            for other, imported in source.imports(used[owner]):
                if imported not in needed[other]:
                    needed[other].add(imported)
                    waiting.add(other)
    dumps = sorted((owner, _dump(statements)) for owner, statements in used.items() if statements)
    digests = [hashlib.sha256(ascii(dumps).encode()).hexdigest()[:16]]
    comments = SAME_AS.findall(file.read_bytes()) if file.is_file() else []
    for digest in digests:  # It grows, so that one harmless edit can follow another.
        earlier = (old.decode() for new, old in comments if new.decode() == digest)
        digests += [old for old in earlier if old not in digests]
    return Identity(tuple(digests), module.__name__)


class _OwnModules:
    """Finds the user's modules without importing them, starting from the one in `file`."""

    def __init__(self, name: str, file: Path) -> None:
        self._package = name.partition(".")[0]
        self._is_installed = any(part in INSTALLED for part in file.parts)
        self._sources = {name: self._read(name, file)}

    def source(self, name: str) -> "_ParsedFile | None":
        if name not in self._sources:
            package, *parts = name.split(".")
            paths = [place.joinpath(*parts) for place in self.places(package)]
            files = (file for p in paths for file in (p / "__init__.py", p.with_suffix(".py")))
            self._sources[name] = self._read(name, next(filter(Path.is_file, files), Path()))
        return self._sources[name]

    def places(self, package: str) -> list[Path]:
        """Where a top-level module is, without any `.py`. A library has no places."""
        try:
            spec = find_spec(package) if package and package not in LIBRARIES else None
        except ValueError:  # A module that was made in memory.
            spec = None
        if not spec:
            return []
        folders = spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]
        is_own = package == self._package or (
            self._is_installed and _distributions(package) & _distributions(self._package)
        )
        return [path for path in map(Path, folders) if is_own or not _is_installed(path)]

    def _read(self, name: str, file: Path) -> "_ParsedFile | None":
        return _ParsedFile(name, file, self) if file.suffix == ".py" and file.is_file() else None


class _ParsedFile:
    """The statements at the top level of one of the user's files."""

    def __init__(self, name: str, file: Path, modules: _OwnModules) -> None:
        self._modules = modules
        self._package = name if file.stem == "__init__" else name.rpartition(".")[0]
        try:
            body = ast.parse(content := file.read_bytes(), file).body
        except (SyntaxError, ValueError):  # Python reports it, if the file is ever imported.
            body = [ast.Assert(ast.Constant(content))]
        self._statements = list(_split(body))

    def used_by(self, names: set[str]) -> list[ast.stmt]:
        """The statements that these names depend on."""
        names, unused = names.union(*map(_names_in, self._effects)), set(self._statements)
        unused -= set(self._effects)
        while more := {s for s in unused if EVERYTHING in names or _binds(s) & names}:
            unused -= more
            names.update(*map(_names_in, more))
        used = [statement for statement in self._statements if statement not in unused]
        bound = [name for statement in used for name in _binds(statement)]
        order_matters = self._effects or len(set(bound)) < len(bound)
        return used if order_matters else sorted(used, key=lambda s: sorted(_binds(s)))

    def imports(self, used: list[ast.stmt]) -> Iterator[tuple[str, str]]:
        """Each module and name that `used` imports. A module that only runs has an empty name."""
        yield self._package, ""
        for statement in self._statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                yield from ((module, "") for module, _ in self._imported_by(statement))
        for node in (node for statement in used for node in ast.walk(statement)):
            yield from self._imported_by(node)

    def _imported_by(self, node: ast.AST) -> Iterator[tuple[str, str]]:
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    parts = alias.name.split(".")
                    yield from ((".".join(parts[: n + 1]), EVERYTHING) for n in range(len(parts)))
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):  # A relative import outside a package.
                    module = resolve_name("." * level + (module or ""), self._package)
                    for alias in aliases:
                        yield from ((module, alias.name), (f"{module}.{alias.name}", EVERYTHING))
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__")
                | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(module)), *_],
            ):
                with suppress(ImportError):
                    yield resolve_name(module, self._package), EVERYTHING

    @cached_property
    def _effects(self) -> list[ast.stmt]:
        """The statements that may do more than give a name a value, such as fill a registry."""
        own = set[str]().union(*map(_binds, filter(self._is_own, self._statements)))
        return [
            statement
            for statement in self._statements
            if not _binds(statement) - {EVERYTHING}
            or any(_names_in(called) & own for called in _called_by(statement))
        ]

    def _is_own(self, statement: ast.stmt) -> bool:
        """Whether it is anything but an import from a library."""
        return not isinstance(statement, ast.Import | ast.ImportFrom) or any(
            self._modules.places(module.partition(".")[0])
            for module, _ in self._imported_by(statement)
        )


def _split(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that an import runs, with one for each name that they import."""
    for statement in statements:
        match statement:
            case ast.Import(names=aliases):
                yield from (ast.Import([alias]) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield from (ast.ImportFrom(module, [alias], level) for alias in aliases)
            case ast.If(test=test) if ast.unparse(test) == "__name__ == '__main__'":
                yield from _split(statement.orelse)
            case _ if not _is_docstring(statement):
                yield statement


def _binds(statement: ast.stmt) -> set[str]:
    """The names that a definition, a plain assignment or an import gives a value."""
    match statement:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return {name} if name not in DYNAMIC_ATTRIBUTES else set()
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return {alias.asname or alias.name.partition(".")[0]}
    return set()


def _called_by(node: ast.AST) -> Iterator[ast.AST]:
    """What a statement calls as it runs, decorators included."""
    yield from getattr(node, "decorator_list", ())
    if isinstance(node, ast.Call):
        yield node.func
    elif isinstance(node, ast.ClassDef):
        yield from node.keywords  # A metaclass.
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _called_by(child)


def _names_in(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name):
                names.add(EVERYTHING if name in DYNAMIC_FUNCTIONS else name)
            case ast.Attribute(value=ast.Name(id="sys"), attr="modules"):
                names.add(EVERYTHING)
            case ast.Attribute(attr=name) | ast.FunctionDef(name=name):
                if name in DYNAMIC_ATTRIBUTES:
                    names.add(EVERYTHING)
    return names


def _dump(node: object) -> object:
    """A tree as plain values. `ast.dump` and `ast.unparse` differ between versions of Python."""
    if isinstance(node, list):
        return [_dump(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if name != "kind"}
    if isinstance(node, ast.JoinedStr):  # Some versions add empty text to an f-string.
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    return type(node).__name__, {k: _dump(v) for k, v in fields.items() if v not in (None, [])}


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_installed(path: Path) -> bool:
    """Whether an installer put a top-level module here, as `pip install --target` also does."""
    folder = path.parent
    return folder.name in INSTALLED or (
        any(folder.glob("*.dist-info")) and bool(_distributions(path.name))
    )


def _distributions(package: str) -> set[str]:
    return set(_installed_packages().get(package, ()))


@cache
def _installed_packages() -> dict[str, Iterable[str]]:
    from importlib import metadata

    return dict(metadata.packages_distributions())
