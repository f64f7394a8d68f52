"""Finding the user's modules that a file imports, without running it."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path


def import_folders(file: Path) -> list[Path]:
    """List the folders where a file finds its imports, first the one above its top package."""
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    # The folder above too, since `models/` is a package even without an `__init__.py`.
    return list(dict.fromkeys([root, file.parent, file.parent.parent]))


def project_root(file: Path) -> Path:
    """Return the folder that holds all that the file can import from its own project."""
    return min(import_folders(file), key=lambda folder: len(folder.parts))


def needed_files(file: Path) -> list[Path]:
    """List the file and all that it imports from its own project, directly or not."""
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
            for base in bases:
                pending += _files_of(base, parts)
    return sorted(found)


def _is_library(folder: Path, name: str) -> bool:
    return name == "orchestrator" or folder.name.endswith("-packages")


def imports_of(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each imported name that may be a module, as its leading dots and its parts."""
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
    """Yield the files below `base` that importing a dotted name runs."""
    for part in parts:
        base /= part
        for file in (base / "__init__.py", base.with_name(f"{part}.py")):
            if file.is_file():
                yield file
