"""The file in which a worker leaves the winner's outputs for the report. It needs no torch."""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.errors import InputError
from orchestrator.storage import Folder

FORMAT = 1
NAME = "showcase.json"


def write_sample_outputs(folder: Folder, step: int, content: Mapping[str, Any]) -> None:
    # Escaped, since a class named after a folder need not be valid Unicode.
    folder.write(NAME, json.dumps({"format": FORMAT, "step": step, **content}).encode())


def read_sample_outputs(folder: Folder, step: int | None) -> dict[str, Any] | None:
    """None unless there is one of the model at `step`: a resumed run may have found a better."""
    try:
        stored: dict[str, Any] = folder.read_json(NAME)
        newer, current = stored["format"] > FORMAT, stored.get("step") == step
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / NAME} is damaged.") from None
    if newer:
        raise InputError(f"{folder / NAME} was written by a newer orchestrator. Upgrade to see it.")
    return stored if current else None
