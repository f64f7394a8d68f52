"""This package's files, for taking it where it is not installed."""

from importlib import resources
from pathlib import Path


def own_files() -> dict[str, Path]:
    """By their names in a wheel. In an editable install, two subpackages lie beside the package."""
    files = {}
    for package in ("orchestrator", "orchestrator.models", "orchestrator.search_spaces"):
        root = Path(str(resources.files(package)))
        for file in root.rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                files[f"{package.replace('.', '/')}/{file.relative_to(root)}"] = file
    return files
