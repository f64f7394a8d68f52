"""Finding the user's code from `file.py:name` or `package.module:name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.config.references import WithArguments, source_file
from orchestrator.errors import InputError, suggest
from orchestrator.seeding import keeping_generators, seed_generators
from orchestrator.usercode import modules
from orchestrator.usercode.imports import import_folders


def resolve(reference: str | Callable[..., Any] | WithArguments, key: str) -> Callable[..., Any]:
    """Import the class or function that the setting `key` names."""
    if isinstance(reference, WithArguments):
        return functools.partial(resolve(reference.name, key), **reference.arguments)
    if not isinstance(reference, str):
        return reference
    separator = ":" if ":" in reference else "."
    place, _, name = reference.rpartition(separator)
    if not place or not name or name == "py":
        raise InputError(f"{key}: write {reference!r} as file.py:name or package.module:name.")
    path = source_file(reference)
    found: Any = _import_file(path, key) if path else _import_module(place, key)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [n for n, v in vars(found).items() if callable(v) and n[0] != "_"]
            raise InputError(f"{key}: {place} has no {part!r}. {suggest(part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{key}: {reference} is not a class or a function.")
    return found  # type: ignore[no-any-return]


def _import_module(name: str, key: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"{key}: there is no module {name!r} to import.") from None
        raise


def _import_file(path: Path, key: str) -> ModuleType:
    """Import a file as running it would: its siblings, and its own package, can be imported."""
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}.")
    path = path.resolve()
    root, *others = import_folders(path)
    sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(root))]
    sys.path += [str(folder) for folder in others if str(folder) not in sys.path]
    # Named by place and content, so that another net.py, or this one edited, is another module.
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    package = path.parent.relative_to(root).parts
    name = ".".join([*package, modules.FILE_MODULE_PREFIX + digest])
    modules.unload_if_stale(root)
    if name in sys.modules:
        return sys.modules[name]
    before = set(sys.modules)
    importlib.invalidate_caches()
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled from source: cached bytecode misses an edit made within the same second.
        with _fixed_seed():
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        modules.unload([name])
        raise
    finally:
        modules.record_imported(sys.modules.keys() - before, [root, *others])
    return module


@contextlib.contextmanager
def _fixed_seed() -> Iterator[None]:
    """Make a file's top level draw the same random numbers in every trial and at prediction."""
    with keeping_generators():
        seed_generators(0)
        yield
