"""The rule that the dashboard reads and writes nothing outside its folder."""

import os
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.storage import Folder


def is_inside(root: Folder, place: Folder) -> bool:
    """Whether a place below the root is still there once its symbolic links are followed."""
    if not (root.local and place.local):
        return True  # An object store has no links.
    return Path(os.path.realpath(place.local)).is_relative_to(root.local)


def require_inside(root: Folder, place: Folder) -> None:
    if not is_inside(root, place):
        raise InputError(f"{place} is a link that leads out of the dashboard's folder.")
