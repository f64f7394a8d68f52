"""The experiment files that come with the package."""

from importlib import resources
from pathlib import Path

from orchestrator.errors import InputError, suggest


def shipped_experiments() -> dict[str, Path]:
    folder = Path(str(resources.files("orchestrator.search_spaces")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def describe_experiments() -> dict[str, str]:
    """Each begins with a comment of one line."""
    files = shipped_experiments().items()
    return {name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in files}


def find_experiment(name: str) -> Path:
    """A file of that name, or else the shipped experiment."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path.absolute()
    shipped = shipped_experiments()
    if name in shipped:
        return shipped[name]
    nearby = [str(p) for pattern in ("*.yaml", "*.yml") for p in path.parent.glob(pattern)]
    raise InputError(f"There is no experiment file {name}. {suggest(name, [*nearby, *shipped])}")
