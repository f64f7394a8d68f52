"""The source and configs of a project whose code trains by itself, as they were at a job's start.

Paths are text here, since a project has thousands of files.
"""

import dataclasses
import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from orchestrator.config.experiment import Experiment
from orchestrator.config.program import is_script, words_of
from orchestrator.config.references import source_file
from orchestrator.environment import is_installed
from orchestrator.errors import RunError
from orchestrator.storage import Folder
from orchestrator.usercode import project_files
from orchestrator.usercode.git_ignores import ignored_files
from orchestrator.usercode.imports import import_folders, needed_files
from orchestrator.usercode.project_files import Entry
from orchestrator.usercode.project_size import MOST_FILES, check_size

FORMAT = 1
CODE = "code"
INDEX = "index.json"
WITHHELD = "withheld"
"""This folder has the copies that MLflow must not get: configs with secrets, and ignored files."""

LARGEST_SOURCE = 2**20
MOST_SOURCE_BYTES = 50 * 2**20
MOST_SOURCE_FILES = 10_000
_MOST_TEXTS_IN_A_FOLDER = 100


@dataclass(frozen=True)
class FrozenProject:
    root: str
    """The folder that holds it all. Other paths are relative to this one."""
    home: str
    """The folder in which the code runs."""
    trees: list[str]
    """The folders that make up the project: `home`, and that of a script outside it."""
    folders: list[str]
    named: dict[str, str]
    """The scripts and the config, by the paths that the settings have for them."""
    files: dict[str, str]
    """The digest of each file that the run has a copy of."""
    executable: list[str]
    withheld: list[str]
    """The names in `files` whose copies are in `withheld/`, and not in `code/`."""
    in_place: list[str]
    """Source that was there, but of which the run has no copy."""
    copies: str
    """The name of the folder with the copies."""
    notices: list[str] = field(default_factory=list, compare=False)

    def path(self, name: str) -> str:
        return os.path.normpath(f"{self.root}/{name}")

    def read(self, name: str, run: Folder | None) -> bytes:
        """Read a file as it was frozen, from the original if unchanged, or else from the run."""
        content = _content_of(self.path(name))
        if run is None or (content is not None and _digest(content) == self.files[name]):
            return content or b""
        try:
            return self.store_of(name, run).read(name)
        except FileNotFoundError:
            raise RunError(f"{name} has changed, and its copy in {run / CODE} is gone.") from None

    def store_of(self, name: str, run: Folder) -> Folder:
        return run / (WITHHELD if name in self.withheld else CODE) / self.copies

    def edited(self) -> list[str]:
        """List the files that are still there, but differ from their copies."""
        edited = []
        for name, digest in self.files.items():
            content = _content_of(self.path(name))
            if content is not None and _digest(content) != digest:
                edited.append(self.path(name))
        return edited

    def is_intact(self) -> bool:
        return all(os.path.lexists(self.path(name)) for name in self.files) and not self.edited()


def home_of(experiment: Experiment) -> str:
    return os.path.realpath(experiment.project or experiment.workdir or Path.cwd())


def shared_folders(experiment: Experiment) -> list[str]:
    home = home_of(experiment)
    return [os.path.normpath(Path(home, Path(name).expanduser())) for name in experiment.shared]


def linked_paths(experiment: Experiment, run: Folder | None) -> set[str]:
    """Return the paths that are no part of the project, even where they lie in its folder."""
    linked = set(shared_folders(experiment))
    if run and run.local:
        linked.add(str(run.local))
        if str(run.local) == home_of(experiment):
            ours = (CODE, WITHHELD, "journal", "trials", "best", "files", "written", "at-best")
            linked |= {str(run.local / name) for name in (*ours, "result.json", "set-aside")}
    return linked


def survey(
    experiment: Experiment, run: Folder | None = None, runs_here: bool = True
) -> FrozenProject:
    """Describe the project as it is now. Refuse one too large for each slot to have a copy."""
    home, linked = home_of(experiment), linked_paths(experiment, run)
    scripts = {str(file): os.path.realpath(file) for file in _scripts_of(experiment)}
    named = dict(scripts)
    if experiment.config_file and Path(experiment.config_file).is_file():
        named[experiment.config_file] = os.path.realpath(experiment.config_file)
    needed = {str(file) for script in scripts.values() for file in needed_files(Path(script))}
    needed |= set(named.values())
    trees = _outermost([home, *(str(import_folders(Path(s))[0]) for s in scripts.values())])
    root = os.path.commonpath([*trees, *(str(Path(file).parent) for file in needed)])

    entries = {tree: list(project_files.walk(tree, linked, MOST_FILES)) for tree in trees}
    everything = [entry for own in entries.values() for entry in own]
    sources = dict.fromkeys(sorted(needed))
    for tree, own in entries.items():
        sources |= dict.fromkeys(_sources_among(own, project_files.is_crowded(tree)))
    notices = []
    if runs_here and not experiment.workdir:
        notices = check_size(entries, sources, home, experiment.shared)
    private = _private_files(sources, entries)
    # What the experiment names is kept all the same, unless that would store the job's secret.
    named_configs = set(named.values()) - set(scripts.values())
    not_stored = (private - set(named.values())) | set(filter(_has_the_jobs_secret, named_configs))
    files, over_limit = _digests(path for path in sources if path not in not_stored)
    if over_limit:
        notices.append(
            f"The project has more source than a run keeps, so {over_limit:,} files are read in "
            "place, and trials may see edits to them. Name folders of data under `shared`."
        )

    def relative(paths: Iterable[str]) -> list[str]:
        return [path.removeprefix(root).lstrip("/") or "." for path in paths]

    present = [entry.path for entry in everything if project_files.is_code(entry.path)]
    folders = [entry.path for entry in everything if entry.kind == "folder"]
    return FrozenProject(
        root=root,
        home=relative([home])[0],
        trees=relative(trees),
        folders=relative(sorted(folders, key=lambda path: path.count("/"))[:1000]),
        named=dict(zip(named, relative(named.values()), strict=True)),
        files=dict(zip(relative(files), files.values(), strict=True)),
        executable=relative(path for path in files if os.access(path, os.X_OK)),
        withheld=relative(
            path for path in files if path in private or project_files.sets_a_secret(path)
        ),
        in_place=relative(path for path in present if path not in files),
        copies=f"project-{_digest(os.fsencode(root))[:8]}",
        notices=notices,
    )


def freeze(experiment: Experiment, run: Folder) -> FrozenProject:
    """Store the project with the run, in the place of any earlier copy."""
    earlier, project = read_frozen(experiment, run), survey(experiment, run)

    def store(name: str) -> str:
        content = project.read(name, None)
        project.store_of(name, run).write(name, content)
        return _digest(content)

    with ThreadPoolExecutor(1 if run.local else 16) as pool:
        digests = dict(zip(project.files, pool.map(store, project.files), strict=True))
    project = replace(project, files=digests)
    index = {"format": FORMAT, "sources": [], "project": dataclasses.asdict(project)}
    (run / CODE).write_json(INDEX, index)
    if earlier:
        for name in earlier.files:
            if name not in digests or earlier.store_of(name, run) != project.store_of(name, run):
                earlier.store_of(name, run).remove(name)
    (run / CODE).sync()
    return project


def read_frozen(experiment: Experiment, run: Folder) -> FrozenProject | None:
    """Read a run's frozen project. A run that keeps only scripts, as in format 2, has None."""
    code = run / CODE
    if not (experiment.run and code.exists(INDEX)):
        return None
    if not (stored := code.read_versioned(INDEX, FORMAT).get("project")):
        return None
    project = FrozenProject(**stored)
    if experiment.project and Path(experiment.project).is_dir():  # A resume may say that it moved.
        home, below = Path(home_of(experiment)), PurePosixPath(project.home).parts
        if not below or home.parts[-len(below) :] == below:
            root = home.parents[len(below) - 1] if below else home
            return replace(project, root=str(root))
    return project


def _scripts_of(experiment: Experiment) -> list[Path]:
    words = words_of(experiment.run)
    file = None if words else source_file(experiment.run)
    if file and file.is_file():
        return [file]
    return [Path(word) for word in words if is_script(word) and not is_installed(word)]


def _outermost(folders: Collection[str]) -> list[str]:
    """Drop the folders that lie inside another, unless that one is crowded (see `is_crowded`)."""

    def is_inside(folder: str, other: str) -> bool:
        return folder.startswith(f"{other}/") and not project_files.is_crowded(other)

    return sorted({f for f in folders if not any(is_inside(f, other) for other in folders)})


def _sources_among(entries: list[Entry], crowded: bool) -> list[str]:
    """Pick the source files, code before other text and shallow paths before deep ones."""
    small = [e.path for e in entries if e.kind == "file" and e.size <= LARGEST_SOURCE]
    small.sort(key=lambda path: path.count("/"))
    code = [p for p in small if project_files.is_code(p) or project_files.is_shell_script(p)]
    texts = [] if crowded else [path for path in small if project_files.is_text(path)]
    counts = Counter(path.rpartition("/")[0] for path in texts)
    return code + [p for p in texts if counts[p.rpartition("/")[0]] <= _MOST_TEXTS_IN_A_FOLDER]


def _private_files(sources: Collection[str], entries: dict[str, list[Entry]]) -> set[str]:
    """Return the sources that must not reach MLflow: secrets, and what git ignores."""
    groups = {tree: [p for p in sources if p.startswith(f"{tree}/")] for tree in entries}
    for path in set(sources).difference(*groups.values()):
        groups.setdefault(str(Path(path).parent), []).append(path)
    private: set[str] = set()
    for folder, paths in groups.items():
        if not paths:
            continue
        gits = [entry.path for entry in entries.get(folder, ()) if entry.path.endswith("/.git")]
        private |= ignored_files(folder, paths, [path.removesuffix("/.git") for path in gits])
        for path in set(paths) - private:
            if _is_secret(path, folder):
                private.add(path)
    return private


def _is_secret(path: str, folder: str) -> bool:
    if project_files.has_secret_name(path.removeprefix(f"{folder}/")):
        return True
    if Path(path).is_symlink() and project_files.has_secret_name(Path(path).resolve().name):
        return True
    content = _content_of(path) or b""
    if project_files.holds_private_key(content):
        return True
    return project_files.holds_a_secret_of_the_settings(path, content)


def _has_the_jobs_secret(path: str) -> bool:
    return project_files.holds_a_secret_of_the_settings(path, _content_of(path) or b"")


def _digests(paths: Iterable[str]) -> tuple[dict[str, str], int]:
    """Hash files until the limits are reached. Also return how many files were left over."""
    digests: dict[str, str] = {}
    size = left = 0
    for path in paths:
        if size > MOST_SOURCE_BYTES or len(digests) >= MOST_SOURCE_FILES:
            left += 1
        elif (content := _content_of(path)) is not None:
            digests[path] = _digest(content)
            size += len(content)
    return digests, left


def _content_of(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
