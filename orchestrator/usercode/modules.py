"""The user's modules in `sys.modules`: telling them from libraries, and unloading them.

Python imports a name only once. That is wrong for the user's code in three cases: a file has been
edited (`unload_if_stale`), the next trial needs it fresh (`users_modules_besides`, `unload`), or
two projects have a module of the same name (`Project`).
"""

import contextlib
import importlib.machinery
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from orchestrator.environment import is_installed
from orchestrator.usercode.imports import import_folders

FILE_MODULE_PREFIX = "_user_"
"""The module of a `file.py:name` is named by this and a digest of the file's path and content."""


class _Imported(NamedTuple):
    module: ModuleType
    file: Path
    modified_at: int | None


_imported: dict[str, _Imported] = {}
"""The user's modules that were imported for a `file.py:name` reference, by name."""


def unload(names: Iterable[str]) -> dict[str, ModuleType]:
    """Take modules out of `sys.modules`, and return them for `reinstate`."""
    return {name: sys.modules.pop(name) for name in list(names)}


def reinstate(modules: Mapping[str, ModuleType]) -> None:
    sys.modules.update(modules)


def location_of(module: ModuleType | None) -> str:
    """Return a module's file, the folder of a namespace package, or "" if it has neither."""
    members = getattr(module, "__dict__", {})  # A lazy module would import on attribute access.
    return str(members.get("__file__") or next(iter(members.get("__path__") or ()), ""))


def users_modules_besides(known: Collection[str]) -> set[str]:
    """Name the user's modules that are not `known`, but for packages with a compiled part."""
    new = [name for name in list(sys.modules) if name not in known]
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    compiled_packages = {
        _top_package(name) for name in new if location_of(sys.modules.get(name)).endswith(suffixes)
    }
    return {
        name
        for name in new
        if _is_users_package(_top_package(name)) and _top_package(name) not in compiled_packages
    }


def _is_users_package(package: str) -> bool:
    if package not in sys.modules:  # A file in a package is imported without that package.
        return True
    location = location_of(sys.modules[package])
    return bool(location) and not is_installed(location) and package != "orchestrator"


def record_imported(names: Iterable[str], folders: Sequence[Path]) -> None:
    """Note which of these new modules come from the user's folders, and the age of their files."""
    for name in names:
        module = sys.modules[name]
        file = Path(location_of(module))
        is_library = _top_package(name) == "orchestrator" or is_installed(str(file))
        is_in_project = any(_provides(folder, name, file) for folder in folders)
        if FILE_MODULE_PREFIX in name or (is_in_project and not is_library):
            _imported[name] = _Imported(module, file, _modified_at(file))


def unload_if_stale(root: Path) -> None:
    """Unload the recorded modules if one was edited, or the project in `root` has its own."""
    if any(_is_stale(name, root) for name in _still_loaded()):
        forget_imported()


def forget_imported() -> None:
    """Unload the recorded modules, so that they are imported anew when they are next needed."""
    unload(_still_loaded())
    _imported.clear()


def _still_loaded() -> list[str]:
    return [name for name, old in _imported.items() if sys.modules.get(name) is old.module]


def _is_stale(name: str, root: Path) -> bool:
    if FILE_MODULE_PREFIX in name:
        return False  # Another path or content would have another name.
    old = _imported[name]
    package = _top_package(name)
    root_has_the_name = (root / package).exists() or (root / f"{package}.py").exists()
    if root_has_the_name and not _provides(root, name, old.file):
        return True
    return _modified_at(old.file) != old.modified_at


class Project:
    """Makes `import helper` mean one project's helper.py, for as long as its code runs.

    One process may load the models of several runs, or of one run beside its edited sources.
    """

    def __init__(self, main: Path, files: Iterable[Path]) -> None:
        self._folders = import_folders(main)
        self._packages = {
            file.relative_to(folder).parts[0].removesuffix(".py")
            for file in files
            for folder in self._folders
            if file.is_relative_to(folder)
        }
        self._packages -= {"orchestrator", *sys.stdlib_module_names}
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer_modules = self._unload_packages()
        reinstate({name: module for name, module in outer_modules.items() if self._shares(module)})
        reinstate(self._modules)
        outer_path = list(sys.path)
        own_path = [str(folder) for folder in self._folders]
        sys.path[:] = dict.fromkeys([own_path[0], *outer_path, *own_path])
        try:
            yield
        finally:
            self._modules = self._unload_packages()
            reinstate(
                {name: module for name, module in self._modules.items() if _is_library(module)}
            )
            reinstate(outer_modules)
            added = [entry for entry in sys.path if entry not in outer_path + own_path]
            sys.path[:] = outer_path + added

    def _unload_packages(self) -> dict[str, ModuleType]:
        return unload(name for name in sys.modules if _top_package(name) in self._packages)

    def _shares(self, module: ModuleType) -> bool:
        """Whether a module that was imported outside this project serves it too."""
        if _is_library(module):
            return True  # A library cannot be imported twice.
        file = getattr(module, "__file__", None)
        if file is None:
            return False
        return any(_provides(folder, module.__name__, Path(file)) for folder in self._folders)


@contextlib.contextmanager
def active(projects: Iterable[Project]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for project in projects:
            stack.enter_context(project.active())
        yield


def _top_package(name: str) -> str:
    return name.partition(".")[0]


def _provides(folder: Path, name: str, file: Path) -> bool:
    """Whether `file` belongs to the module or package that `folder` has for this name."""
    package = _top_package(name)
    return file.is_relative_to(folder / package) or file == folder / f"{package}.py"


def _is_library(module: ModuleType) -> bool:
    return is_installed(getattr(module, "__file__", None) or "")


def _modified_at(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.is_file() else None
