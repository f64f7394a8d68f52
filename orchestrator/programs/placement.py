"""Where a trial's code lies and runs: in this process's copy of the project, or in `workdir`."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.config.experiment import Experiment
from orchestrator.config.program import is_script, words_of
from orchestrator.config.references import source_file
from orchestrator.programs.project_copy import Extent, ProjectCopy
from orchestrator.programs.scratch import remove_abandoned_copies
from orchestrator.storage import Folder
from orchestrator.usercode.frozen_project import FrozenProject, read_frozen, survey

_copies: dict[Folder | None, ProjectCopy] = {}
"""This process's one copy, by the run that it is for. A slot keeps it from trial to trial."""


@dataclass(frozen=True)
class Placement:
    experiment: Experiment
    """The experiment, with the paths of the code and the config that are to be used."""
    directory: str
    own_copy: ProjectCopy | None = None
    """The copy that `directory` is in, unless all trials run in one folder."""
    import_path: tuple[str, ...] = ()
    """The copy's folders for those of the project that are on Python's path."""
    late_path: tuple[str, ...] = ()
    """The copy's folders of packages with an editable install, for the end of Python's path."""
    is_frozen: bool = True
    """False for a job of format 1 or 2, which keeps neither its project nor versions of files."""


def place(experiment: Experiment, run: Folder | None = None) -> Placement:
    """Choose where a trial runs. Without a run, that is a new copy of the project as it is now."""
    project = read_frozen(experiment, run) if run else survey(experiment)
    if project is None:
        return replace(_in_place(experiment), is_frozen=False)
    if not experiment.workdir:
        return _in_copy(experiment, _copy_of(project, experiment, run, "all"))
    if project.is_intact():
        return _in_place(experiment)
    placed = _in_copy(experiment, _copy_of(project, experiment, run, "source"))
    directory = directory_for(placed.experiment.run, experiment.workdir)
    return replace(placed, directory=directory, own_copy=None)


def place_for_a_look(experiment: Experiment) -> Placement:
    """Choose where to import the code or ask for its options, which may write a few files."""
    if experiment.workdir:
        return _in_place(experiment)
    project = survey(experiment, runs_here=False)
    return _in_copy(experiment, _copy_of(project, experiment, None, "what is quick"))


def as_frozen(experiment: Experiment, project: FrozenProject, run: Folder) -> Experiment:
    """Return the experiment with the source that a resume's trials will see, for its checks."""
    if project.is_intact():
        return experiment
    copy = ProjectCopy(project, experiment, run, "source")
    return _located(experiment, copy).model_copy(update={"project": copy.directory})


def remove_copies() -> None:
    """Remove this process's copy, and those of workers on this machine that have ended."""
    while _copies:
        _, copy = _copies.popitem()
        copy.scratch.close()
    remove_abandoned_copies()


def directory_for(run: object, workdir: str | None) -> str:
    """Return the working directory. On a node that lacks `workdir`, it is the code's folder."""
    if workdir and Path(workdir).is_dir():
        return str(Path(workdir))
    scripts = (Path(word) for word in words_of(run) if is_script(word))
    file = source_file(run) or next(scripts, None)
    if file and file.parent.is_dir():
        return str(file.parent)
    return str(Path.cwd())


@contextlib.contextmanager
def entered(placement: Placement) -> Iterator[None]:
    """Set the working directory and Python's path for code that runs in this process."""
    added = {*placement.import_path, *placement.late_path}
    sys.path[:] = [*placement.import_path, *sys.path, *placement.late_path]
    try:
        with contextlib.chdir(placement.directory):
            yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]


def _in_place(experiment: Experiment) -> Placement:
    folder = experiment.workdir or experiment.project
    return Placement(experiment, directory_for(experiment.run, folder))


def _in_copy(experiment: Experiment, copy: ProjectCopy) -> Placement:
    import_path = tuple(copy.locate(entry) for entry in sys.path if copy.locate(entry) != entry)
    late_path = tuple(map(copy.locate, _folders_of_editable_packages(copy.project)))
    return Placement(_located(experiment, copy), copy.directory, copy, import_path, late_path)


def _folders_of_editable_packages(project: FrozenProject) -> list[str]:
    """Find the folders of editable packages, whose import hooks come after Python's path."""
    folders = set()
    for name in project.files:
        if not name.endswith("/__init__.py"):
            continue
        file = Path(project.path(name))
        package, folder = file.parent.name, file.parent.parent
        if package.isidentifier() and not (folder / "__init__.py").exists():
            with contextlib.suppress(ImportError, ValueError):
                found = importlib.util.find_spec(package)
                if found and found.origin and Path(found.origin).resolve() == file:
                    folders.add(str(folder))
    return sorted(folders)


def _copy_of(
    project: FrozenProject, experiment: Experiment, run: Folder | None, extent: Extent
) -> ProjectCopy:
    copy = _copies.get(run) if run else None
    if not (copy and copy.project == project and Path(copy.directory).is_dir()):
        remove_copies()
        copy = _copies[run] = ProjectCopy(project, experiment, run, extent)
    return copy


def _located(experiment: Experiment, copy: ProjectCopy) -> Experiment:
    run: Any = experiment.run
    if words := words_of(run):
        run = copy.locate(run) if isinstance(run, str) else [copy.locate(word) for word in words]
    elif file := source_file(run):
        run = f"{copy.locate(str(file))}:{run.rpartition(':')[2]}"
    config = copy.locate(experiment.config_file) if experiment.config_file else None
    return experiment.model_copy(update={"run": run, "config_file": config})
