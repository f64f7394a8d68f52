"""This package's files, for taking it where it is not installed."""

from importlib import resources
from pathlib import Path


def own_files() -> dict[str, Path]:
    """Map this package's files by their names in a wheel, also in an editable install."""
    files = {}
    for package in ("orchestrator", "orchestrator.models", "orchestrator.search_spaces"):
        root = Path(str(resources.files(package)))
        for file in root.rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                files[f"{package.replace('.', '/')}/{file.relative_to(root)}"] = file
    return files
