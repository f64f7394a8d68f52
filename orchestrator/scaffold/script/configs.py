"""The config file that a script is most likely run with."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.config import tree
from orchestrator.errors import InputError
from orchestrator.programs.config_file import read_config
from orchestrator.scaffold.script.source import Source, text_of
from orchestrator.scaffold.script.space import has_rate

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_FOLDERS = ("config", "configs", "conf", "cfg", "cfgs", "settings", "options", "experiments")
_OTHER_TOOLS_NAMES = (
    *("pyproject", "package", "environment", "docker-compose", "mkdocs", "ruff", "dvc"),
    *("codecov", "conda", "pixi", "result", "results", "metrics"),
)
_USUAL_NAMES = ("config", "cfg", "default", "train", "base")
_MOST_FILES = 200
_LARGEST_FILE = 2**18


def values_in(file: Path) -> dict[str, Any]:
    return tree.flatten(read_config(file))


def files_near(source: Source, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    """List the config files beside the script or in a folder of configs, shallowest first."""
    files: list[Path] = []
    for folder in source.folders:
        files += sorted(folder.iterdir())
        for name in _FOLDERS:
            files += sorted((folder / name).rglob("*"), key=lambda path: (len(path.parts), path))
    files = [file for file in files if file.suffix in suffixes and file.is_file()]
    return list(dict.fromkeys(files))[:_MOST_FILES]


def existing(source: Source, name: object) -> Path | None:
    """Return the config file that a string in the script names, if it exists."""
    if not isinstance(name, str) or not name.endswith(SUFFIXES):
        return None
    paths = [Path(os.path.normpath(folder / name)) for folder in source.folders]
    return next(filter(os.path.isfile, paths), None)


def named_in(source: Source) -> Path | None:
    files = []
    for node in source.nodes:
        if file := existing(source, text_of(node)):
            files.append(file)
    readable = dict(_readable(files))
    return max(readable, key=lambda file: has_rate(readable[file]), default=None)


def likeliest(source: Source, wanted: set[str]) -> Path | None:
    """Pick the config file that has a learning rate and the most keys among the `wanted` words."""
    fitness = {}
    for file, values in _readable(files_near(source)):
        keys = {step for key in values for step in key.split(".")}
        if keys & wanted or has_rate(values):
            fitness[file] = (has_rate(values), len(keys & wanted), file.stem in _USUAL_NAMES)
    return max(fitness, key=fitness.__getitem__, default=None)


def _readable(files: list[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in files:
        is_foreign = file.stem in _OTHER_TOOLS_NAMES or file.name.startswith(".")
        if is_foreign or file.stat().st_size > _LARGEST_FILE:
            continue
        with contextlib.suppress(InputError):
            values = values_in(file)
            if "run" not in values or not any(key.startswith("sweep.") for key in values):
                yield file, values
