"""Finding the user's code from `file.py:name` or `package.module:name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from orchestrator.config.references import WithArguments, source_file
from orchestrator.errors import InputError, suggest
from orchestrator.seeding import keeping_generators, seed_generators


class _Imported(NamedTuple):
    module: ModuleType
    file: Path
    stamp: int | None


_imported: dict[str, _Imported] = {}
"""The user's modules that their files have brought into this process."""


def resolve(reference: str | Callable[..., Any] | WithArguments, key: str) -> Callable[..., Any]:
    """The class or function that the setting `key` names."""
    if isinstance(reference, WithArguments):
        return functools.partial(resolve(reference.name, key), **reference.arguments)
    if not isinstance(reference, str):
        return reference
    place, _, name = reference.rpartition(":") if ":" in reference else reference.rpartition(".")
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


def import_folders(file: Path) -> list[Path]:
    """Where a user's file finds its imports. The first is above its outermost package."""
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    # The folder above too, since `models/` is a package even without an `__init__.py`.
    return list(dict.fromkeys([root, file.parent, file.parent.parent]))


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
    name = ".".join([*package, f"_user_{digest}"])
    _forget_if_stale(root)
    if name in sys.modules:
        return sys.modules[name]
    before = set(sys.modules)
    importlib.invalidate_caches()
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled from source: cached bytecode misses an edit made within the same second.
        with _same_draws():
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _remember(sys.modules.keys() - before, [root, *others])
    return module


@contextlib.contextmanager
def _same_draws() -> Iterator[None]:
    """A file's top level draws the same random numbers in every trial, and at prediction."""
    with keeping_generators():
        seed_generators(0)
        yield


def _remember(names: Iterable[str], folders: Sequence[Path]) -> None:
    for name in names:
        module, top = sys.modules[name], name.partition(".")[0]
        places = getattr(module, "__dict__", {})
        file = Path(places.get("__file__") or next(iter(places.get("__path__", ())), ""))
        beside = any(file.is_relative_to(f / top) or file == f / f"{top}.py" for f in folders)
        installed = top == "orchestrator" or "site-packages" in file.parts
        if "_user_" in name or (beside and not installed):
            _imported[name] = _Imported(module, file, _stamp(file))


def _forget_if_stale(root: Path) -> None:
    """Python would go on using a module that was edited, or that another project also has."""
    live = {name: old for name, old in _imported.items() if sys.modules.get(name) is old.module}

    def stale(name: str, old: _Imported) -> bool:
        if "_user_" in name:
            return False  # its name has its place and content
        top = name.partition(".")[0]
        rivals = [path for path in (root / top, root / f"{top}.py") if path.exists()]
        hidden = rivals and not any(old.file.is_relative_to(path) for path in rivals)
        return bool(hidden) or _stamp(old.file) != old.stamp

    if any(stale(name, old) for name, old in live.items()):
        for name in live:
            del sys.modules[name], _imported[name]


def forget_imported() -> None:
    """The user's files that were imported through `resolve` are imported anew when next needed."""
    for name, old in _imported.items():
        if sys.modules.get(name) is old.module:
            del sys.modules[name]
    _imported.clear()


def _stamp(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.is_file() else None
