"""Finds users' own models, stages and losses, by import path or entry point.

A name may come from a store or a checkpoint, so `find` never imports a module because a name
mentions it. The user supplies the module: on the command line, by installing a package that has an
entry point, or with an `import` in their own program.
"""

import inspect
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module, invalidate_caches
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import Any

from foveal.runtime.code_identity import EVERYTHING, INSTALLED, Identity, identify
from foveal.runtime.errors import FovealError, check_choice

VARIABLE = "FOVEAL_PLUGINS"
GROUPS = {"model": "foveal.models", "stage": "foveal.stages", "loss": "foveal.losses"}
IMPORT_PATH = re.compile(r"(\w+(?:\.\w+)*):(\w+)")


class NotSupplied(FovealError):
    """A store or a checkpoint names code that the user has not supplied."""


@dataclass(frozen=True)
class OwnModule:
    """A module of the user's, as this process imported it."""

    folder: Path  # The entry of `sys.path` that holds it.
    identities: dict[str, Identity]  # Of all of it, and of each name that was found in it.


supplied: dict[str, str] = {}  # What the user typed, and the module or `module:Name` that it means.
_sources: dict[str, OwnModule] = {}
# By module and name. Each is taken once, since the files may be edited while a command runs.
_found: dict[tuple[str, str], tuple[object, Identity]] = {}
_lock = Lock()


def supply(typed: str) -> str:
    """Import a `module` or `file.py` that the user typed, with an optional `:Name`.

    Returns:
        The same as an import path, which holds no folder.
    """
    target, colon, name = _split_name(typed)
    file = Path(target if target.endswith(".py") else f"{target.partition('.')[0]}.py").absolute()
    module = file.stem if target.endswith(".py") else target
    if not all(map(str.isidentifier, [*module.split("."), *([name] if colon else [])])):
        raise FovealError(
            f"{typed!r} is not an import path. Give one like my_code, my_code:Name or "
            "folder/my_code.py:Name, with only letters, digits and _ in each name."
        )
    if target.endswith(".py") and not file.is_file():
        raise FovealError(f"There is no file {target}.")
    _search(file.parent)
    imported = _import(module)
    if file.is_file() and "." not in module and _file_of(imported) != file.resolve():
        raise FovealError(f"{file.name} has the name of another module. Rename the file.")
    if colon:
        _attribute(imported, name)
    supplied[typed] = module + colon + name
    return supplied[typed]


def _split_name(typed: str) -> tuple[str, str, str]:
    """The module or file, and any colon and name. A path may hold a colon, as after a drive."""
    return (typed, "", "") if typed.endswith(".py") or ":" not in typed else typed.rpartition(":")


def find(kind: str, name: str, base: type | None, built_in: Collection[str] = ()) -> Any:
    """The user's subclass of `base`, or with no `base` any callable.

    Args:
        kind: "model", "stage" or "loss".
        name: `module:Name` in a module that is supplied, or the name of an entry point.
        base: The class that it must extend.
        built_in: Foveal's own names of this kind, which the error for an unknown name lists.
    """
    return _find(kind, name, base, built_in)[0]


def identity(kind: str, name: str) -> Identity:
    """The identity of the code that `find` gives."""
    return _find(kind, name, None, ())[1]


def supplied_identity(path: str) -> Identity | None:
    """The identity of the code at an import path, if it has been imported."""
    module, _, name = path.partition(":")
    is_supplied = module in sys.modules and name in vars(sys.modules[module])
    return _identity_in(module, name) if is_supplied else None


def digests_of(definition: object) -> list[str]:
    """The digest of what `find` gave, under each of its names. Foveal's own classes have none."""
    return sorted({known.digest for found, known in list(_found.values()) if found is definition})


def _find(
    kind: str, name: str, base: type | None, built_in: Collection[str]
) -> tuple[Any, Identity]:
    if not (match := IMPORT_PATH.fullmatch(name)):
        installed = entry_points(kind)
        try:
            check_choice(kind, name, [*built_in, *installed])
        except FovealError as error:
            raise FovealError(f"{error} Or install its package, or give module:Name.") from None
        module, _, attribute = installed[name].partition(":")
        _import(module)
    else:
        module, attribute = match.groups()
        if module not in sys.modules:
            # An entry point may name the package, and a store the module within it.
            for path in entry_points(kind).values():
                declared, _, its_name = path.partition(":")
                if its_name == attribute and declared.split(".")[0] == module.split(".")[0]:
                    _import(declared)
        if module not in sys.modules:
            raise not_supplied(kind, name)
    found = _attribute(sys.modules[module], attribute)
    if base and not (isinstance(found, type) and issubclass(found, base)):
        raise FovealError(f"{name} is not a {kind}. Subclass {base.__module__}.{base.__name__}.")
    if not callable(found):
        raise FovealError(f"{name} is not a {kind}. Give a function.")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise FovealError(f"The {kind} {name} is incomplete. Give it these methods: {missing}.")
    _record(sys.modules[module])
    known = _identity_in(module, attribute)
    if module in _sources:
        _sources[module].identities[attribute] = known
    return found, known


def _identity_in(module: str, name: str) -> Identity:
    found = vars(sys.modules[module])[name]
    if (module, name) not in _found or _found[module, name][0] is not found:
        _found[module, name] = found, identify(sys.modules[module], name)
    return _found[module, name][1]


def not_supplied(kind: str, path: str) -> NotSupplied:
    """The error that says how to supply the code at an import path."""
    module = path.partition(":")[0]
    return NotSupplied(
        f"This needs the {kind} {path}, and Foveal imports only code that you name. If you trust "
        f"it, add `--plugin {module}` (or the path of its file), or in Python `import {module}`."
    )


def supplied_classes(base: type) -> list[str]:
    """The import paths of the subclasses of `base` that were named, or that a named module has."""
    classes = []
    for path in supplied.values():
        module, _, name = path.partition(":")
        for key, value in vars(sys.modules[module]).items():
            if isinstance(value, type) and issubclass(value, base):
                is_own = f"{value.__module__}.".startswith(f"{module}.") and key[0] != "_"
                is_base = inspect.isabstract(value) and value.__subclasses__()
                if key == name or (not name and is_own and not is_base):
                    classes.append(f"{module}:{key}")
    return classes


def entry_points(kind: str) -> dict[str, str]:
    """The import path of each entry point that installed packages declare. It imports none."""
    from importlib import metadata

    return {e.name: f"{e.module}:{e.attr}" for e in metadata.entry_points(group=GROUPS[kind])}


def options() -> list[str]:
    """The words with which a suggested command supplies the same code as this one."""
    targets = dict.fromkeys(_split_name(typed)[0] for typed in supplied)
    return [word for target in targets for word in ("--plugin", target)]


@contextmanager
def reporting(what: str, advice: str = "", module: str | None = None) -> Iterator[None]:
    """Turn any failure of the user's code into one line, with its place in their file."""
    try:
        yield
    except FovealError:
        raise
    except (Exception, SystemExit) as error:
        modules = {
            module,
            *(name for m, own in _sources.items() for name in _modules_beside(m, own.folder)),
        }
        places = [
            f" at line {line} of {frame.f_code.co_filename}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") in modules
        ]
        reason = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise FovealError(
            f"{what} failed{''.join(places[-1:])}. {reason}. {advice}".rstrip()
        ) from error


@dataclass(frozen=True)
class RunOnUnpickle:
    """Makes its call when it is unpickled. A scheduler sees only bytes, and so needs no Foveal."""

    call: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call, ()


def dumps(value: object) -> bytes:
    """Pickle for a worker. Unpickling first imports the user's modules that this process uses."""
    if _sources:
        value = RunOnUnpickle(partial(_import_and_load, dict(_sources), pickle.dumps(value)))
    return pickle.dumps(value)


def _import_and_load(sources: dict[str, OwnModule], content: bytes) -> Any:
    with _lock:
        # A worker outlives commands, so it may hold the code as it was before an edit.
        wanted = _identities(sources)
        if any(wanted.get(name, held) != held for name, held in _identities(_sources).items()):
            _forget_modules()
        for module, source in sources.items():
            if source.folder.name not in INSTALLED:
                _search(source.folder)
            advice = f"Every worker needs the same code, in {source.folder} or installed."
            try:
                imported = _import(module)
            except FovealError as error:
                raise FovealError(f"On a worker: {error} {advice}") from None
            if _sources.get(module) != source and any(
                identify(imported, name) != known for name, known in source.identities.items()
            ):
                raise FovealError(f"A worker has another version of {module}. {advice}")
            _sources[module] = source
    return pickle.loads(content)


def _identities(sources: dict[str, OwnModule]) -> dict[tuple[str, str], Identity]:
    return {
        (m, name): known for m, own in sources.items() for name, known in own.identities.items()
    }


def _forget_modules() -> None:
    for module, source in _sources.items():
        for name in _modules_beside(module, source.folder):
            del sys.modules[name]
        if source.folder.name not in INSTALLED and str(source.folder) in sys.path:
            sys.path.remove(str(source.folder))
    _sources.clear()
    _found.clear()


def _search(folder: Path) -> None:
    """Let imports find this folder. It comes last, so that its files shadow no library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    invalidate_caches()


def _import(module: str) -> ModuleType:
    with reporting(f"Importing {module}", module=module):
        try:
            imported = import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise FovealError(
                f"There is no module {module} in this folder or among the installed ones."
            ) from None
    _record(imported)
    return imported


def _attribute(module: ModuleType, name: str) -> Any:
    # Not `getattr`, with which some packages import more modules.
    if name not in vars(module):
        raise FovealError(f"The module {module.__name__} has no {name}.")
    return vars(module)[name]


def _record(module: ModuleType) -> None:
    """Note a module's code as it is first used."""
    if module.__name__ not in _sources and (folder := _root_of(module)):
        _sources[module.__name__] = OwnModule(folder, {EVERYTHING: identify(module, EVERYTHING)})


def _modules_beside(module: str, folder: Path) -> list[str]:
    """The user's imported modules: all from a folder of theirs, or one installed package."""
    return [
        name
        for name, other in list(sys.modules.items())
        if (package := name.partition(".")[0]) != "foveal"
        and (package == module.partition(".")[0] or folder.name not in INSTALLED)
        and _root_of(other) == folder
    ]


def _file_of(module: ModuleType) -> Path | None:
    file = vars(module).get("__file__")
    return Path(file).resolve() if file and Path(file).is_file() else None


def _root_of(module: object) -> Path | None:
    """The folder from which a module can be imported by its name, if there is one."""
    if not isinstance(module, ModuleType) or not isinstance(vars(module).get("__file__"), str):
        return None
    tail = "/" + module.__name__.replace(".", "/")
    stem = Path(vars(module)["__file__"]).as_posix().removesuffix(".py").removesuffix("/__init__")
    is_importable = stem.endswith(tail) and module.__name__ != "__main__"
    return Path(stem.removesuffix(tail) + "/") if is_importable else None
