"""Each trial finds its worker as the first one did."""

import contextlib
import gc
import importlib.machinery
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

from orchestrator.environment import LIBRARY_FOLDERS
from orchestrator.usercode import process_state

T = TypeVar("T")


class NeedsFreshProcess(Exception):
    """The user's code cannot be imported a second time in this process."""


class Isolation:
    """Undoes what a trial has changed, and forgets the user's modules.

    So each trial imports those anew, which resets their variables and caches, and repeats whatever
    they set on import.
    """

    def __init__(self) -> None:
        self._settings, self._path = process_state.read_settings(), [*sys.path]
        self._modules, self._patches = set(sys.modules), process_state.Patches()
        self._sample = process_state.sample_of_arithmetic()
        self._has_forgotten = self._is_patched = False

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                yield
        finally:
            self._undo()

    def import_code(self, imports: Callable[[], T]) -> T:
        """A library is imported only once, so what it sets then must stay for every trial."""
        before, modules = process_state.read_settings(), set(sys.modules)
        result = self._import(imports)
        first, new = process_state.read_settings(), sys.modules.keys() - modules
        if first == before or new <= self._users_modules():
            return result
        own = {name: sys.modules[name] for name in self._users_modules()}
        path = [*sys.path]
        self._undo()
        try:
            result = imports()
        except Exception:  # This trial keeps to the first import, and the next gets a new process.
            sys.modules.update(own)
            sys.path[:] = path
            process_state.restore_settings(first)
            return result
        second = process_state.read_settings()
        of_libraries = {k: v for k, v in first.items() if v != before.get(k) == second.get(k)}
        self._settings |= of_libraries
        process_state.restore_settings(second | of_libraries)
        return result

    def is_as_new(self) -> bool:
        return not self._is_patched and bool(process_state.sample_of_arithmetic() == self._sample)

    def _import(self, imports: Callable[[], T]) -> T:
        try:
            return imports()
        except Exception as error:
            if self._has_forgotten:
                raise NeedsFreshProcess from error
            raise

    def _undo(self) -> None:
        self._patches.undo()
        process_state.restore_settings(self._settings)
        names = self._users_modules()
        self._is_patched |= process_state.patches_a_library([sys.modules[name] for name in names])
        for name in names:
            del sys.modules[name]
        self._modules = set(sys.modules)
        sys.path[:] = self._path + [p for p in sys.path if p not in self._path and _is_installed(p)]
        if names:
            self._has_forgotten = True
            gc.collect()  # or their variables would pile up, trial after trial

    def _users_modules(self) -> set[str]:
        """New ones, of packages that are not installed and have no compiled part."""
        new = sys.modules.keys() - self._modules
        compiled = tuple(importlib.machinery.EXTENSION_SUFFIXES)
        kept = {name.partition(".")[0] for name in new if _place(name).endswith(compiled)}
        return {
            name for name in new if _is_users(top := name.partition(".")[0]) and top not in kept
        }


def _place(name: str) -> str:
    members = getattr(sys.modules.get(name), "__dict__", {})
    return str(members.get("__file__") or next(iter(members.get("__path__") or ()), ""))


def _is_users(package: str) -> bool:
    if package not in sys.modules:  # the name that a file in a package was imported under
        return True
    place = _place(package)
    return bool(place) and not _is_installed(place) and package != "orchestrator"


def _is_installed(place: str) -> bool:
    return place.startswith(LIBRARY_FOLDERS) or "-packages" in place
