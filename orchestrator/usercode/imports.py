"""The user's modules that a file imports: finding them, and keeping two projects' apart."""

import ast
import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from orchestrator.usercode.resolving import import_folders


def project_root(file: Path) -> Path:
    """The folder that holds all that the file can import as its own."""
    return min(import_folders(file), key=lambda folder: len(folder.parts))


def needed_files(file: Path) -> list[Path]:
    """The file and what it imports from its own project, in turn. Nothing is run."""
    folders, root = import_folders(file), project_root(file)
    package = file.parent.relative_to(folders[0]).parts
    found: set[Path] = set()
    pending = [file, *_files_of(folders[0], package)]
    while pending:
        path = pending.pop()
        if path in found or not path.is_relative_to(root):
            continue
        found.add(path)
        for level, parts in imports_of(path):
            if level:
                bases = list(path.parents[level - 1 : level])
            else:
                bases = [f for f in folders if parts[0] in package or not _is_library(f, parts[0])]
            pending += [module for base in bases for module in _files_of(base, parts)]
    return sorted(found)


def _is_library(folder: Path, name: str) -> bool:
    return name == "orchestrator" or folder.name.endswith("-packages")


def imports_of(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The leading dots and the parts of each name that may be a module."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return  # Importing it will say what is wrong.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, [*module, alias.name]) for alias in node.names)


def _files_of(base: Path, parts: Iterable[str]) -> Iterator[Path]:
    """Those that importing a dotted name runs."""
    for part in parts:
        base /= part
        yield from filter(Path.is_file, (base / "__init__.py", base.with_name(f"{part}.py")))


class Project:
    """Makes `import helper` mean one project's helper.py, for as long as its code runs.

    One process may load the models of several runs, or of one run beside its edited sources.
    """

    def __init__(self, main: Path, files: Iterable[Path]) -> None:
        folders = import_folders(main)
        self._path = [str(folder) for folder in folders]
        self._names = {
            file.relative_to(folder).parts[0].removesuffix(".py")
            for file in files
            for folder in folders
            if file.is_relative_to(folder)
        } - {"orchestrator", *sys.stdlib_module_names}
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        before = self._take_modules()
        own = {name: module for name, module in before.items() if self._keeps(module)}
        sys.modules.update(own | self._modules)
        path = [*sys.path]
        sys.path[:] = dict.fromkeys([self._path[0], *path, *self._path])
        try:
            yield
        finally:
            self._modules = self._take_modules()
            sys.modules.update(
                {n: m for n, m in self._modules.items() if _is_installed(m)} | before
            )
            sys.path[:] = path + [entry for entry in sys.path if entry not in path + self._path]

    def _take_modules(self) -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in names}

    def _keeps(self, module: ModuleType) -> bool:
        file = getattr(module, "__file__", None)
        if _is_installed(module):
            return True  # A library cannot be imported twice.
        return file is not None and any(
            Path(file).is_relative_to(Path(entry, module.__name__.partition(".")[0] + suffix))
            for entry in self._path
            for suffix in ("", ".py")
        )


@contextlib.contextmanager
def active(projects: Iterable[Project]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for project in projects:
            stack.enter_context(project.active())
        yield


def _is_installed(module: ModuleType) -> bool:
    return "-packages" in (getattr(module, "__file__", None) or "")
