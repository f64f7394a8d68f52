"""Finding experiment files, and making their paths absolute, as workers run in other folders."""

import os
import re
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from orchestrator.config.program import is_script
from orchestrator.config.references import source_file
from orchestrator.config.tree import SPACE, VARIANTS
from orchestrator.errors import InputError, suggest
from orchestrator.redact import is_masked, with_options_joined
from orchestrator.storage import is_uri

START_FROM = "sweep.start_from"
FILES = {
    START_FROM,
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
    return map_texts(key, value, lambda key, text: _anchor_text(key, text, base))


def map_texts(key: str, value: Any, change: Callable[[str, str], Any]) -> Any:
    """With `change(key, text)` for each text. A value for another key counts as that key."""
    if key.startswith(VARIANTS):
        key = key.removeprefix(VARIANTS).partition(".")[2]
    if isinstance(value, Mapping):
        if f"{key}." == VARIANTS:
            return {name: map_texts("", variant, change) for name, variant in value.items()}
        if key.startswith(SPACE):
            keys = {"choice": key.removeprefix(SPACE), "when": ""}
            return {k: map_texts(keys.get(k, key), v, change) for k, v in value.items()}
        below = f"{key}." if key not in ("", START_FROM) else ""
        return {k: map_texts(f"{below}{k}", v, change) for k, v in value.items()}
    if isinstance(value, list):
        return [map_texts(key, item, change) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return change(key, value) if isinstance(value, str) and value else value


def masked_keys(key: str, value: Any) -> list[str]:
    """Those below `key` whose secrets were not stored."""
    found: list[str] = []

    def note(key: str, text: str) -> None:
        if is_masked(key, text):
            found.append(key)

    map_texts(key, with_options_joined(value), note)
    return list(dict.fromkeys(found))


def is_model_argument(key: str) -> bool:
    """Only the user's code knows what such a text means, so it is passed on as it was written."""
    return key.startswith(("model.", "params.", "metrics.")) and key != "model.name"


def _anchor_text(key: str, text: str, base: Path) -> str:
    if text.removeprefix(_SQLITE).startswith("${env:"):
        return text
    if key == "tracking.uri" and text.startswith(_SQLITE):
        return _SQLITE + _absolute(text.removeprefix(_SQLITE), base)
    if is_uri(text) or is_model_argument(key):
        return text
    if key in ("workdir", "project", "config_file") or (key == "run" and _names_a_file(text, base)):
        return _absolute(text, base)
    place, _, name = text.rpartition(":")
    if file := source_file(text):
        return f"{_absolute(str(file), base)}:{name}"
    if all(part.isidentifier() for part in [*place.split("."), *name.split(".")]):
        return _anchor_module(place, name, base) or text
    return _absolute(text, base) if key in FILES else text


def _names_a_file(word: str, base: Path) -> bool:
    """Of a command. Other paths in it are found from `workdir` all the same."""
    spelt_so = re.fullmatch(r"\.\.?/[^\s{:]+|[^\s={:]+\.py", word)
    return bool(spelt_so) or (("/" in word or "." in word) and is_script(_absolute(word, base)))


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
    return os.path.normpath(base / os.path.expanduser(text))  # noqa: PTH111  (it takes any text)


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
