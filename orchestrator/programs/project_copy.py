"""A slot's own copy of the project, which one trial after another has as its working directory.

It lies at the project's whole path below a scratch folder, and the folders above it hold links to
their real content, so that `../data` resolves. Files are real copies, since a write would pass
through a link to the original. Between trials only what has changed is put back.
"""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from orchestrator.config.experiment import Experiment
from orchestrator.programs.file_copies import (
    Stamp,
    copy_file,
    copy_link,
    move,
    remove,
    stamps_below,
)
from orchestrator.programs.scratch import PARENT, Scratch, name_in_run
from orchestrator.storage import Folder
from orchestrator.usercode import project_files
from orchestrator.usercode.frozen_project import FrozenProject, linked_paths, shared_folders
from orchestrator.usercode.project_size import NOTICEABLE_FILES, too_costly

Kind = Literal["folder", "file", "link", "frozen"]
Extent = Literal["source", "what is quick", "all"]
"""What is copied. The rest is linked, and so a trial can only run in a copy of it `all`."""


class ProjectCopy:
    def __init__(
        self,
        project: FrozenProject,
        experiment: Experiment,
        run: Folder | None,
        extent: Extent,
    ) -> None:
        self.project, self._run, self._extent = project, run, extent
        self.scratch = Scratch()
        self._top = str(self.scratch.path / project_files.MIRROR)
        self.directory = self._top + project.path(project.home)
        self._frozen = {project.path(name): name for name in project.files}
        self._executable = set(project.executable)
        self._plan = self._planned(experiment)
        Path(self._top).mkdir()
        for path in self._plan:
            self._make(path)
        self._fresh = stamps_below(self._top)

    def locate(self, path: str) -> str:
        """Return the path of a project's file or folder in this copy. Other paths stay."""
        if path in self.project.named:
            return self._top + self.project.path(self.project.named[path])
        if not path.startswith("/") or "\0" in path:
            return path
        real = os.path.realpath(path)
        if not any(Path(real).is_relative_to(self.project.path(t)) for t in self.project.trees):
            return path
        inside = self._top + real
        return inside if os.path.realpath(inside) == inside else path

    def written(self) -> dict[str, tuple[str, Stamp]]:
        """Return the path and stamp of each new or changed file, by its name in the run folder."""
        return self._written(stamps_below(self._top))

    def _path_of(self, name: str) -> Path:
        parts = (".." if part == PARENT else part for part in name.split("/"))
        return Path(os.path.normpath(Path(self.directory, *parts)))

    def bring_back(self, kept: Path) -> list[str]:
        """Copy in what an earlier attempt wrote, except the project's source. Return the names."""
        names = []
        for name in Folder(str(kept)).files_and_links():
            target = self._path_of(name)
            is_inside = os.path.realpath(target.parent).startswith(self._top)
            if is_inside and str(target).removeprefix(self._top) not in self._frozen:
                target.parent.mkdir(parents=True, exist_ok=True)
                remove(target)
                if (kept / name).is_symlink():
                    copy_link(kept / name, target)
                else:
                    copy_file(kept / name, target)
                names.append(name)
        return names

    def reset(self, keep_in: Path | None = None) -> None:
        """Put everything back as it was. What was written moves to the folder `keep_in`."""
        now = stamps_below(self._top)
        if now == self._fresh:
            return
        changed = sorted(path for path, stamp in now.items() if self._fresh.get(path) != stamp)
        for path in changed:
            if stat.S_ISDIR(now[path].mode):
                Path(path).chmod(0o700)
        if keep_in:
            for name, (path, _) in self._written(now).items():
                move(Path(path), keep_in / name)
        for path in changed:
            remove(path)
        for path in self._plan:
            if not os.path.lexists(self._top + path):
                self._make(path)
        self._fresh = stamps_below(self._top)

    def _written(self, now: dict[str, Stamp]) -> dict[str, tuple[str, Stamp]]:
        found = {}
        for path, stamp in now.items():
            if stamp.is_file_or_link and self._fresh.get(path) != stamp:
                found[name_in_run(path, self.directory)] = path, stamp
        return found

    def _planned(self, experiment: Experiment) -> dict[str, Kind]:
        """Decide what stands for each original path, with every folder before its content."""
        project = self.project
        trees = [project.path(tree) for tree in project.trees]
        plan: dict[str, Kind] = {}
        shared: list[str] = []
        walked: set[str] = set()
        if self._extent != "source":
            shared = shared_folders(experiment)
            for folder in shared:
                with contextlib.suppress(OSError):  # The code will say so, if it needs the folder.
                    Path(folder).mkdir(parents=True, exist_ok=True)
            plan = self._present(trees, linked_paths(experiment, self._run))
            walked = {*trees, *(path for path, kind in plan.items() if kind == "folder")}
        plan |= dict.fromkeys(self._frozen, "frozen")
        plan |= dict.fromkeys(shared, "link")

        parents = {path.rpartition("/")[0] for path in (*self._frozen, *shared)}
        parents |= {*trees, project.path(project.home)}
        parents |= {str(parent) for folder in parents for parent in Path(folder).parents}
        for folder in parents - set(shared):
            plan[folder] = "folder"
            if folder not in walked:
                for path in _content_of(folder or "/"):
                    plan.setdefault(path, "link")
        return _without_what_is_below_links(plan)

    def _present(self, trees: list[str], linked: set[str]) -> dict[str, Kind]:
        """List what lies in the project and beside it now, except source that is new to the job."""
        project = self.project
        plan: dict[str, Kind] = {}
        inside_trees = tuple(f"{tree}/" for tree in trees)
        for entry in project_files.small_neighbours(project.path(project.home), linked):
            if not entry.path.startswith(inside_trees):
                plan[entry.path] = entry.kind
        if self._extent == "all":
            plan |= dict.fromkeys(map(project.path, project.folders), "folder")
        known = {*map(project.path, project.in_place), *self._frozen}
        for tree in trees:
            for path, kind in self._kinds_in(tree, linked).items():
                if kind != "file" or path in known or not project_files.is_code(path):
                    plan[path] = kind
        return plan

    def _kinds_in(self, tree: str, linked: set[str]) -> dict[str, Kind]:
        if self._extent == "all":
            return {entry.path: entry.kind for entry in project_files.walk(tree, linked)}
        entries = project_files.walk(tree, linked, NOTICEABLE_FILES)
        groups = project_files.by_top_level(entries, tree)
        kinds: dict[str, Kind] = dict.fromkeys(too_costly(groups), "link")
        for path in groups.keys() - kinds.keys():
            kinds |= {entry.path: entry.kind for entry in groups[path]}
        return kinds

    def _make(self, path: str) -> None:
        kind, target = self._plan[path], Path(self._top + path)
        if kind == "folder":
            target.mkdir()
        elif kind == "link":
            # The user's link from one place in the project to another stays inside the copy.
            real = os.path.realpath(path)
            is_inner = real != path and self._plan.get(real) == "folder"
            is_inner &= real.startswith(f"{self.project.root}/")
            target.symlink_to(self._top + real if is_inner else path)
        elif kind == "file":
            with contextlib.suppress(FileNotFoundError):  # It has gone meanwhile.
                copy_file(path, target)
        else:
            name = self._frozen[path]
            target.write_bytes(self.project.read(name, self._run))
            if name in self._executable:
                target.chmod(0o755)
            earlier = time.time() - 10  # so that a write shows even where the clock is coarse
            os.utime(target, (earlier, earlier))


def _without_what_is_below_links(plan: dict[str, Kind]) -> dict[str, Kind]:
    reachable: dict[str, Kind] = {}
    for path in sorted(plan.keys() - {"", "/"}):
        parent = path.rpartition("/")[0]
        if not parent or reachable.get(parent) == "folder":
            reachable[path] = plan[path]
    return reachable


def _content_of(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as items:
        for item in items:
            is_ours = item.name.startswith(project_files.SCRATCH_PREFIX)
            if item.name != project_files.BYTECODE and not is_ours:
                yield item.path
