"""`${env:NAME}` in settings: replaced for use, and kept as it was written for storage."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import paths
from orchestrator.errors import InputError
from orchestrator.redact import VARIABLE, learn, names_a_secret


def names_in(settings: Any) -> list[str]:
    found: list[str] = []
    paths.map_texts("", settings, lambda _, text: found.extend(VARIABLE.findall(text)))
    return list(dict.fromkeys(found))


def expand(settings: Any, key: str = "") -> Any:
    """Fill in the environment's values. A relative path in one starts at the working directory."""

    def expanded(key: str, text: str) -> Any:
        if not (names := VARIABLE.findall(text)):
            return text
        for name in names:
            if name not in os.environ:
                raise InputError(f"{key} needs the environment variable {name}, which is not set.")
        filled = VARIABLE.sub(lambda match: learn(os.environ[match[1]], variable=match[1]), text)
        if VARIABLE.fullmatch(text) and not names_a_secret(key, names[0]):
            filled = typed(filled)
        return paths.anchor(key, filled, Path.cwd())

    return paths.map_texts(key, settings, expanded)


def typed(text: str) -> Any:
    """Parse a text that spells a number, true, false or null. Return any other as it is."""
    try:
        value = json.loads(text, parse_constant=str)
    except ValueError:
        return text
    return text if isinstance(value, str | list | dict) else value


def fill(settings: Any, values: Mapping[str, Any]) -> Any:
    """Replace each setting that consists of just one of these variables with its value."""
    if not values:
        return settings
    by_spelling = {f"${{env:{name}}}": value for name, value in values.items()}
    return paths.map_texts("", settings, lambda _, text: by_spelling.get(text, text))


def as_written(used: Any, written: Any) -> Any:
    """Put the variables of `written`, which may be in a short form, back into `used`."""
    if not names_in(written):
        return used
    if isinstance(used, list):
        items = written if isinstance(written, list) else [written]
        return [as_written(one, other) for one, other in zip(used, items, strict=True)]
    if not isinstance(used, Mapping):
        return written
    if not isinstance(written, Mapping):
        bare = next((key for key in ("name", "path") if key in used), None)
        return {**used, bare: written} if bare else used
    return {key: as_written(value, written.get(key)) for key, value in used.items()}
