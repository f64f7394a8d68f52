"""Resetting a worker between trials, so that each finds it as the first one did."""

import contextlib
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

from orchestrator.environment import is_installed
from orchestrator.usercode import modules, process_state

T = TypeVar("T")


class NeedsFreshProcess(Exception):
    """The user's code cannot be imported a second time in this process."""


class Isolation:
    """Undoes what a trial has changed, and forgets the user's modules.

    So each trial imports those anew, which resets their variables and caches, and repeats whatever
    they set on import.
    """

    def __init__(self) -> None:
        self._path = list(sys.path)
        self._modules = set(sys.modules)
        self._patches = process_state.Patches()
        self._first_probe = process_state.probe_training_step()
        # After the probe, whose first optimizer has torch set a variable of the environment.
        self._settings = process_state.read_settings()
        self._has_unloaded = False
        self._library_is_patched = False

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                yield
        finally:
            self._undo()

    def import_code(self, imports: Callable[[], T]) -> T:
        """Import the user's code, and keep for later trials what its libraries set on import.

        A library is imported only once. So if new libraries came in and the settings changed, the
        code is imported again: what does not change this time was set by a library.
        """
        before = process_state.read_settings()
        modules_before = set(sys.modules)
        result = self._import(imports)
        after_first = process_state.read_settings()
        if after_first == before:
            return result
        users_names = modules.users_modules_besides(self._modules)
        new_libraries = sys.modules.keys() - modules_before - users_names
        if not new_libraries:
            return result

        first_modules = {name: sys.modules[name] for name in users_names}
        first_path = list(sys.path)
        self._undo()
        try:
            result = imports()
        except Exception:  # This trial keeps to the first import, and the next gets a new process.
            modules.reinstate(first_modules)
            sys.path[:] = first_path
            process_state.restore_settings(after_first)
            return result
        after_second = process_state.read_settings()
        set_by_libraries = {
            name: value
            for name, value in after_first.items()
            if value != before.get(name) and after_second.get(name) == before.get(name)
        }
        self._settings |= set_by_libraries
        process_state.restore_settings(after_second | set_by_libraries)
        return result

    def is_reusable(self) -> bool:
        """Whether all that the trials changed was undone, so that the process can be reused."""
        if self._library_is_patched:
            return False
        return bool(process_state.probe_training_step() == self._first_probe)

    def _import(self, imports: Callable[[], T]) -> T:
        try:
            return imports()
        except Exception as error:
            if self._has_unloaded:
                raise NeedsFreshProcess from error
            raise

    def _undo(self) -> None:
        self._patches.undo()
        process_state.restore_settings(self._settings)
        names = modules.users_modules_besides(self._modules)
        if process_state.patches_a_library([sys.modules[name] for name in names]):
            self._library_is_patched = True
        modules.unload(names)
        self._modules = set(sys.modules)
        added = [entry for entry in sys.path if entry not in self._path]
        sys.path[:] = self._path + [entry for entry in added if is_installed(entry)]
        if names:
            self._has_unloaded = True
            gc.collect()  # Otherwise their variables would pile up, trial after trial.
