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
    """Make the paths in the setting `key` absolute, from `base`. The key "" is all settings."""
    return map_texts(key, value, lambda key, text: _anchor_text(key, text, base))


def map_texts(key: str, value: Any, change: Callable[[str, str], Any]) -> Any:
    """Replace each text in a setting with `change(key, text)`.

    A text in the search space, a variant or `start_from` comes with the key that it would set.
    """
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
    """List the keys below `key` whose secrets were masked when they were stored."""
    found: list[str] = []

    def note(key: str, text: str) -> None:
        if is_masked(key, text):
            found.append(key)

    map_texts(key, with_options_joined(value), note)
    return list(dict.fromkeys(found))


def is_model_argument(key: str) -> bool:
    """Whether a key goes to the user's code, which gets its text as it was written."""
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
    """Whether a word of a command is a script. Its other paths start at `workdir`."""
    is_spelled_as_path = re.fullmatch(r"\.\.?/[^\s{:]+|[^\s={:]+\.py", word)
    if is_spelled_as_path:
        return True
    return ("/" in word or "." in word) and is_script(_absolute(word, base))


def _anchor_module(module: str, name: str, base: Path) -> str | None:
    """Name a module of the user's project by its file, since it is not installed."""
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
    """Describe each shipped experiment by the comment on its first line."""
    files = shipped_experiments().items()
    return {name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in files}


def find_experiment(name: str) -> Path:
    """Return the file of that name, or else the shipped experiment."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path.absolute()
    shipped = shipped_experiments()
    if name in shipped:
        return shipped[name]
    nearby = [str(p) for pattern in ("*.yaml", "*.yml") for p in path.parent.glob(pattern)]
    raise InputError(f"There is no experiment file {name}. {suggest(name, [*nearby, *shipped])}")
