"""A run's model, rebuilt with its code as that was when it was trained."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.storage import Folder
from orchestrator.training.saved_model import DESCRIPTION, SavedModel, load_model, read_description
from orchestrator.usercode.imports import Project
from orchestrator.usercode.snapshot import code_as_trained

HOOKS = ("transform", "collate")


def model_folder(directory: Folder) -> Folder:
    for folder in (directory / "best", directory):
        if folder.exists(DESCRIPTION):
            return folder
    shown = redact(str(directory))
    if not directory.exists():
        raise InputError(f"There is no run folder {shown}.")
    raise InputError(
        f"There is no model in {shown}. A run has one in best/ from its first validation on."
    )


def load_as_trained(
    folder: Folder, model: str | Callable[..., Any] | None
) -> tuple[SavedModel, list[Project]]:
    """The model, and the copies of the user's code that must be `active` while it runs."""
    stored = read_description(folder)
    projects: list[Project] = []

    def as_trained(reference: str) -> str:
        found, project = code_as_trained(reference, folder)
        projects.extend([project] if project else [])
        return found

    if model is None and not stored["model"]["python_arguments"]:
        found = as_trained(stored["model"]["name"])
        model = found if projects else None
    settings = stored["preprocessing"].get("settings", {})
    hooks = {key: as_trained(settings[key]) for key in HOOKS if settings.get(key)}
    with active(projects):
        saved = load_model(folder, model)
    if hooks:
        preprocessing = {**saved.preprocessing, "settings": settings | hooks}
        saved = dataclasses.replace(saved, preprocessing=preprocessing)
    return saved, projects


@contextlib.contextmanager
def active(projects: Sequence[Project]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for project in projects:
            stack.enter_context(project.active())
        yield
