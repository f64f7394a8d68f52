"""A run's copy of the user's code, so that its models outlive a move or an edit of the source."""

import atexit
import dataclasses
import functools
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from orchestrator.config.experiment import Experiment
from orchestrator.config.program import is_script, words_of
from orchestrator.config.references import source_file
from orchestrator.storage import Folder, is_uri
from orchestrator.usercode.imports import needed_files, project_root
from orchestrator.usercode.modules import Project

logger = logging.getLogger(__name__)

FORMAT = 1
_FOLDER = "code"
_INDEX = "index.json"
_MAX_MODEL_DEPTH = 5
"""A model lies in run/best, or at the deepest in run/trials/<trial>/folds/<fold>/best."""
T = TypeVar("T")


@dataclass(frozen=True)
class _Source:
    """One file that the experiment names."""

    original: str
    root: str
    """The folder that holds it and its imports."""
    main: str
    files: Mapping[str, str]
    """The hash of each file that it needs, by its path below the root. `main` is among them."""

    @property
    def folder(self) -> str:
        """The folder of the copies. Its name is no identifier, and so no package's."""
        return f"project-{_digest(self.root.encode())[:8]}"

    def is_named_by(self, file: Path) -> bool:
        """Whether `file` is the original, or a copy from which an earlier resume ran."""
        return str(file) == self.original or file.as_posix().endswith(f"/{self.folder}/{self.main}")

    def is_unchanged(self) -> bool:
        try:
            return all(_digest(Path(self.root, n).read_bytes()) == h for n, h in self.files.items())
        except OSError:
            return False


def snapshot_code(settings: object, run: Folder, only: Container[str] | None = None) -> None:
    """Copy each `file.py:name` that the settings hold into the run, with what it imports.

    Called again, it brings the copies of the sources that still exist up to date, or `only` those.
    """
    code = run / _FOLDER
    sources = {source.original: source for source in _read_index(code)}

    def copy(reference: str, file: Path) -> str:
        if only is not None and str(file) not in only:
            return reference
        if (source_file(reference) == file and file.is_file()) or is_script(str(file)):
            sources[str(file)] = _copy(file, code)
        return reference

    _map_references(settings, copy)
    if sources and settings:
        stored = [dataclasses.asdict(source) for source in sources.values()]
        code.write_json(_INDEX, {"format": FORMAT, "sources": stored})
        code.sync()


def uncopied_sources(settings: object, run: Folder) -> list[str]:
    """List the source files that the settings name, and of which the run has no copy."""
    found: list[str] = []

    def note(reference: str, file: Path) -> str:
        if file.is_file() and not _source_of(file, run) and str(file) not in found:
            found.append(str(file))
        return reference

    _map_references(settings, note)
    return found


def files_of(settings: object) -> set[Path]:
    """Return the user's source files that the settings name, and those that these import."""
    if isinstance(settings, str):
        file = None if is_uri(settings) else source_file(settings)
        return set(needed_files(file.resolve())) if file and file.is_file() else set()
    return {file for member in _members(settings).values() for file in files_of(member)}


def locate_code(settings: T, run: Folder, but: Container[str] = ()) -> T:
    """Point an experiment, or prepared data, at the run's copy of each missing or edited source.

    The sources in `but` stay where they are.
    """

    def locate(reference: str, file: Path) -> str:
        if str(file) in but or not (source := _source_of(file, run)):
            return reference
        names_the_original = str(file) == source.original
        is_usable = source.is_unchanged() if names_the_original else file.is_file()
        if is_usable:
            return reference
        return _with_file(reference, _copied_root(source, run) / source.main)

    return _map_references(settings, locate)  # type: ignore[no-any-return]


def edited_sources(run: Folder) -> list[str]:
    """List the sources that still exist, but that differ from the run's copy, imports included."""
    sources = _read_index(run / _FOLDER)
    return [s.original for s in sources if Path(s.original).is_file() and not s.is_unchanged()]


def code_as_trained(reference: str, model: Folder, projects: list[Project]) -> str:
    """Point a saved model's reference at the original if unchanged, or else at its run's copy.

    The project that must be active while that code runs is appended to `projects`.
    """
    if (file := source_file(reference)) is None:
        return reference
    run = model
    for _ in range(_MAX_MODEL_DEPTH + 1):
        if source := _source_of(file, run):
            root = Path(source.root) if source.is_unchanged() else _copied_root(source, run)
            if root != Path(source.root) and Path(source.original).is_file():
                logger.warning(f"{source.original} has changed. The model runs on the run's copy.")
            projects.append(Project(root / source.main, [root / name for name in source.files]))
            return _with_file(reference, root / source.main)
        run = run.parent
    return reference


def _copy(file: Path, code: Folder) -> _Source:
    main = file.resolve()
    root = project_root(main)
    contents = {path.relative_to(root).as_posix(): path.read_bytes() for path in needed_files(main)}
    hashes = {name: _digest(content) for name, content in contents.items()}
    source = _Source(str(file), str(root), main.relative_to(root).as_posix(), hashes)
    for name, content in contents.items():
        code.write(f"{source.folder}/{name}", content)
    return source


def _read_index(code: Folder) -> list[_Source]:
    stored = code.read_versioned(_INDEX, FORMAT)["sources"] if code.exists(_INDEX) else []
    return [_Source(**source) for source in stored]


def _source_of(file: Path, run: Folder) -> _Source | None:
    return next((s for s in _read_index(run / _FOLDER) if s.is_named_by(file)), None)


def _copied_root(source: _Source, run: Folder) -> Path:
    code = run / _FOLDER
    if code.local and not Path(source.root).is_dir():
        return code.local / source.folder
    return _copy_among_links(code / source.folder, source.root, tuple(source.files.items()))


@functools.cache
def _copy_among_links(copies: Folder, root: str, files: tuple[tuple[str, str], ...]) -> Path:
    """Put the copies among links to the rest of the project, as code reads files beside itself."""
    scratch = Path(tempfile.mkdtemp(prefix="orchestrator-code-")).resolve()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    folder = scratch / copies.name
    names = [name for name in copies.files() if (folder / name).resolve().is_relative_to(folder)]
    for name in names:
        Folder.at(folder).write(name, copies.read(name))
    for inner in {parent for name in names for parent in Path(name).parents}:
        for entry in Path(root, inner).glob("*"):
            link = folder / inner / entry.name
            if not link.exists() and entry.name not in ("__pycache__", "__init__.py"):
                link.symlink_to(entry)
    return folder


def _with_file(reference: str, file: Path) -> str:
    return f"{file}:{reference.rpartition(':')[2]}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _map_references(value: Any, change: Callable[[str, Path], str]) -> Any:
    """Apply `change` to each `file.py:name` in a value. Unchanged parts are not copied."""
    if isinstance(value, str):
        file = None if is_uri(value) else source_file(value)
        return change(value, file) if file else value
    if value is None or isinstance(value, int | float):  # Prepared data has thousands of numbers.
        return value
    old = _members(value)
    if isinstance(value, Experiment) and value.run:
        return value.model_copy(update={"run": _map_run(value.run, change)})
    new = {key: _map_references(member, change) for key, member in old.items()}
    changed = {key: member for key, member in new.items() if member is not old[key]}
    if not changed:
        return value
    if isinstance(value, BaseModel):
        return value.model_copy(update=changed)
    if isinstance(value, dict):
        return new
    if isinstance(value, list | tuple):
        return type(value)(new.values())
    return dataclasses.replace(value, **changed)


def _map_run(run: Any, change: Callable[[str, Path], str]) -> Any:
    """Apply `change` to the function or the scripts of `run`."""
    if not (words := words_of(run)):
        return _map_references(run, change)
    changed = []
    for word in words:
        if word.startswith("/"):  # A script is treated as `file:name` with an empty name.
            changed.append(change(f"{word}:", Path(word)).removesuffix(":"))
        else:
            changed.append(word)
    return changed[0] if isinstance(run, str) else changed


def _members(value: Any) -> dict[Any, Any]:
    """Return the parts of a container or of one of our objects. The user's objects have none."""
    if type(value) in (dict, list, tuple):
        return value if isinstance(value, dict) else dict(enumerate(value))
    if not type(value).__module__.startswith("orchestrator."):
        return {}
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return dict(value) if isinstance(value, BaseModel) else {}
