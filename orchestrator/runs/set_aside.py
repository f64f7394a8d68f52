"""`set-aside/`: what a job would otherwise have had to replace or delete."""

import itertools
import shutil
from collections.abc import Iterable

from orchestrator.runs import layout
from orchestrator.storage import Folder


class SetAside:
    """One occasion's `set-aside/N/`, in which each name is as it was in the run folder."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        taken = (run / layout.SET_ASIDE).names()
        number = next(n for n in itertools.count(1) if str(n) not in taken)
        self.name = f"{layout.SET_ASIDE}/{number}"
        self._folder = run / self.name

    def copy(self, names: Iterable[str]) -> None:
        """Copy files or folders here, and skip those that do not exist."""
        self._run.copy_together(self._files_of(names), self._folder)

    def move(self, names: Iterable[str]) -> None:
        """Move files or folders here, and skip those that do not exist."""
        for name in [name for name in names if self._run.has_entry(name)]:
            if self._run.local and self._folder.local:
                (self._folder.local / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._run.local / name, self._folder.local / name)
            else:
                self.copy([name])
                self._run.remove(name)

    def _files_of(self, names: Iterable[str]) -> list[str]:
        files = []
        for name in names:
            if (self._run / name).is_folder():
                files += [f"{name}/{inner}" for inner in (self._run / name).files_and_links()]
            elif self._run.exists(name):
                files.append(name)
        return files
