"""Making paths absolute where they are written, since workers run in other directories."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.config.tree import SPACE
from orchestrator.references import source_file
from orchestrator.storage import is_uri

_FILES = {
    "data.train",
    "data.validation",
    "data.test",
    "train.init_from",
    "train.init_from.path",
    "train.distill.teacher",
}
_SQLITE = "sqlite:///"


def anchor(key: str, value: Any, base: Path) -> Any:
    """`value`, as the setting `key` ("" for a whole experiment), with paths taken from `base`."""
    if isinstance(value, Mapping):
        if key.startswith(SPACE) and isinstance(value.get("choice"), list):
            return {**value, "choice": anchor(key.removeprefix(SPACE), value["choice"], base)}
        return {k: anchor(f"{key}.{k}" if key else str(k), v, base) for k, v in value.items()}
    if isinstance(value, list):
        return [anchor(key, item, base) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return _anchor_text(key, value, base) if isinstance(value, str) and value else value


def _anchor_text(key: str, text: str, base: Path) -> str:
    if key == "tracking.uri" and text.startswith(_SQLITE):
        return _SQLITE + _absolute(text.removeprefix(_SQLITE), base)
    if is_uri(text):
        return text
    if key.startswith("model.") and key != "model.name":
        return text  # the model's own argument
    place, _, name = text.rpartition(":")
    if file := source_file(text):
        return f"{_absolute(str(file), base)}:{name}"
    if all(part.isidentifier() for part in [*place.split("."), *name.split(".")]):
        return _anchor_module(place, name, base) or text
    return _absolute(text, base) if key in _FILES else text


def _anchor_module(module: str, name: str, base: Path) -> str | None:
    """A module of the user's project is not installed, so it has to be found by its file."""
    if module.partition(".")[0] == "orchestrator":
        return None
    stem = module.replace(".", "/")
    for root in (base, Path.cwd()):
        for file in (root / f"{stem}.py", root / stem / "__init__.py"):
            if file.is_file():
                return f"{file}:{name}"
    return None


def _absolute(text: str, base: Path) -> str:
    return os.path.normpath(base / Path(text).expanduser())
