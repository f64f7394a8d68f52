"""A run folder cut down to one model and all the code of the user's that it needs."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.checkpoint.model_folder import (
    DESCRIPTION,
    FOLDS,
    WEIGHTS,
    frozen_files,
    members,
    read_description,
    read_file,
)
from orchestrator.config.references import SHIPPED_MODELS, describe, source_file
from orchestrator.environment import LIBRARY_FOLDERS
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.training.saved_model import hook_references
from orchestrator.usercode.resolving import resolve
from orchestrator.usercode.snapshot import code_as_trained, snapshot_code


def write_portable(
    folder: Folder, model: str | Callable[..., Any] | None, run: Folder
) -> list[str]:
    """Copy the model and its code into `run`, and return the model's references to code."""
    best = run / "best"
    for member in members(folder):
        destination = best if member is folder else best / member.name
        references = _write_model(member, model, destination)
    if folder.exists(FOLDS):
        best.write(FOLDS, folder.read(FOLDS))
    for file, place in frozen_files(folder).items():
        run.write(file, place.read(file))
    snapshot_code(references, run)
    return references


def without_row_hashes(preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the hashes that would tell an export's reader whether a row was trained on."""
    kept = {key: value for key, value in preprocessing.items() if key != "trained_rows"}
    if "others" in kept:
        kept["others"] = {name: without_row_hashes(own) for name, own in kept["others"].items()}
    return kept


def _write_model(folder: Folder, model: str | Callable[..., Any] | None, copy: Folder) -> list[str]:
    stored = read_description(folder)
    unsaved = stored["model"]["python_arguments"]
    if model is None and unsaved:
        raise InputError(
            f"The model had arguments that JSON cannot hold: {', '.join(unsaved)}. Write a "
            "function that builds it from the others, and name that with --model file.py:name."
        )
    given = code_as_trained(stored["model"]["name"], folder, []) if model is None else model
    stored["model"] |= {"name": _portable_reference(given, "model"), "python_arguments": []}
    references = [stored["model"]["name"]]
    stored["preprocessing"] = without_row_hashes(stored["preprocessing"])
    settings = stored["preprocessing"].get("settings", {})
    for key, holder, name in hook_references(settings):
        if stored["data"]["kind"] == "dataset":
            del settings[key]  # They take the dataset's own items, which no request can hold.
        else:
            holder[name] = _portable_reference(
                code_as_trained(holder[name], folder, []), f"data.{key}"
            )
            references.append(holder[name])
    copy.write(WEIGHTS, read_file(folder, WEIGHTS))
    copy.write_json(DESCRIPTION, stored)
    return references


def _portable_reference(code: str | Callable[..., Any], key: str) -> str:
    """Name the user's code by its file, so that it is copied, and a library's by its module."""
    reference = describe(code)
    reference = SHIPPED_MODELS.get(reference, reference)
    module, _, name = reference.rpartition(":" if ":" in reference else ".")
    if file := source_file(reference):
        if not file.is_file():
            raise InputError(f"{key}: there is no file {file}, and the run holds no copy of it.")
        return f"{file.resolve()}:{name}"
    is_unnamed = not isinstance(code, str) and not hasattr(code, "__qualname__")
    is_nested = "<" in name  # As in <locals> and <lambda>.
    if module == "__main__" or is_nested or is_unnamed:
        remedy = (
            "name it with --model file.py:name, or export to onnx from Python with `model=`"
            if key == "model"
            else "train with it from there"
        )
        raise InputError(
            f"{key}: {name} was defined in a notebook, a script or a function, so an MLflow model "
            f"cannot carry its code. Put it at the top level of a file of its own, and {remedy}."
        )
    resolve(reference, key)
    return f"{_file_of_user_module(module) or module}:{name}"


def _file_of_user_module(module: str) -> Path | None:
    """Return an imported module's file, or None if it belongs to a library or to this package."""
    if module.partition(".")[0] == "orchestrator":
        return None
    spec = sys.modules[module].__spec__ or importlib.util.find_spec(module)
    origin = spec.origin if spec else None
    if not origin or origin.startswith(LIBRARY_FOLDERS) or "-packages" in origin:
        return None
    return Path(origin).resolve()
