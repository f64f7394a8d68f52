"""A model folder: the weights, and the description that rebuilds what they fit. Loads no torch."""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import safetensors

from orchestrator.config import lossless
from orchestrator.config.experiment import Experiment
from orchestrator.config.references import describe
from orchestrator.config.resolved import plain_variables
from orchestrator.config.train import LOSS_KEYS
from orchestrator.config.variables import as_written, names_in
from orchestrator.errors import InputError
from orchestrator.redact import masked, redact
from orchestrator.storage import Damaged, Folder

FORMAT = 1
"""The format of the JSON files that the trainer writes."""
FORMAT_WITH_PARTS = 2
"""The format of a model or a checkpoint that leaves out frozen weights, or is sharded."""
WEIGHTS = "model.safetensors"
DESCRIPTION = "model.json"
FOLDS = "folds.json"
"""A folder with a model for each fold has this file instead, with the `step` and `metrics`."""
_TRAIN_KEYS = {*LOSS_KEYS, "batch_size", "grad_accum_steps", "metric", "mode", "metrics"}


def find_model(location: Folder, key: str | None = None) -> Folder:
    """Return a run's `best/`, or `location` if it is a model folder. `key` is its setting."""
    runs = [location, location.parent] if location.name == "best" else [location]
    for run in runs:
        if _runs_program(run):
            prefix = f"{key}: " if key else ""
            raise InputError(
                f"{prefix}{redact(str(run))} holds code that trains by itself, "
                "and this needs a model in our format. Load the files in best/ with your own code."
            )
    for folder in (location / "best", location):
        if any(map(folder.exists, (DESCRIPTION, WEIGHTS, FOLDS))):
            return folder
    problem = (
        f"There is no model in {location}. A run has one in best/ from its first validation on."
        if location.exists()
        else f"There is no run folder {location}."
    )
    raise InputError(redact(f"{key}: {problem}" if key else problem))


def _runs_program(run: Folder) -> bool:
    if not run.exists("experiment.yaml"):
        return False
    return re.search(rb"^run:", run.read("experiment.yaml"), re.MULTILINE) is not None


def frozen_file(digest: str) -> str:
    return f"frozen/{digest}.safetensors"


def find_frozen(folder: Folder, digests: Mapping[str, str]) -> Folder:
    """Return the folder, or the nearest above it, whose `frozen/` has these weights."""
    wanted = {frozen_file(digest) for digest in digests.values()}
    location = folder
    while wanted and not any(map(location.exists, sorted(wanted)[:2])):
        if location.parent == location:
            raise InputError(
                redact(
                    f"{folder} needs its run's frozen/ folder, in it or above it. Keep the run "
                    "folder together, or export the model."
                )
            )
        location = location.parent
    there = {f"frozen/{name}" for name in (location / "frozen").names()} if wanted else set()
    missing = wanted - there
    if missing:
        file = location / min(missing)
        raise InputError(redact(f"{folder} needs the frozen weight {file}, which is missing."))
    return location


def frozen_files(folder: Folder) -> dict[str, Folder]:
    """Return the files of frozen weights that a model needs, each with its base folder."""
    files: dict[str, Folder] = {}
    for member in members(folder):
        digests = read_description(member).get("frozen", {})
        files |= dict.fromkeys(map(frozen_file, digests.values()), find_frozen(member, digests))
    return files


def fold_name(index: int) -> str:
    return f"fold{index + 1}"


def members(folder: Folder) -> list[Folder]:
    """Return the folders of the folds' models, or else that of the one model."""
    if not folder.exists(FOLDS):
        return [folder]
    return [folder / fold_name(i) for i in range(folder.read_versioned(FOLDS, FORMAT)["folds"])]


def require_single(folder: Folder, key: str) -> Folder:
    first = members(folder)[0]
    if first is not folder:
        raise InputError(
            redact(f"{key}: {folder} has a model for each fold. Name one, as {first}.")
        )
    return folder


def read_file(folder: Folder, name: str) -> bytes:
    try:
        return folder.read(name)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"There is no saved model in {folder}: it lacks {name}.") from None


def read_description(folder: Folder) -> dict[str, Any]:
    read_file(folder, DESCRIPTION)  # for its message, if there is none
    return folder.read_versioned(DESCRIPTION, FORMAT_WITH_PARTS)


def whole_description(folder: Folder) -> dict[str, Any] | None:
    """Return a model's description, or None unless its weights are as they were written."""
    try:
        if folder.exists(FOLDS):
            each = [whole_description(member) for member in members(folder)]
            if not all(each):
                return None
            return folder.read_versioned(FOLDS, FORMAT) | {"members": each}
        stored = folder.read_versioned(DESCRIPTION, FORMAT_WITH_PARTS)
        weights = folder.read(WEIGHTS)
        if "crc32" not in stored:  # as first released
            safetensors.deserialize(weights)
    except (FileNotFoundError, Damaged, safetensors.SafetensorError):
        return None
    if "crc32" in stored and stored["crc32"] != checksum(weights):
        return None
    return stored


def checksum(content: bytes) -> str:
    """Return a CRC-32, which shows damage. SHA-256 can cost a tenth of a short epoch."""
    return f"{zlib.crc32(content):08x}"


class ModelWriter:
    """Writes the model folders of one run. What they share is encoded once."""

    def __init__(self, experiment: Experiment, **described: Any) -> None:
        """`described` holds the description's other members that last the run, as JSON values."""
        model, train = experiment.model, experiment.train
        plain = {key: value for key, value in model.arguments.items() if lossless.is_plain(value)}
        written = as_written(lossless.plain(plain, describe), experiment._written.get("model"))
        names = names_in(written)
        self._format = FORMAT
        self._shared = _lines(
            model={
                "name": describe(model.name),
                "arguments": lossless.pack(masked({key: written[key] for key in plain})),
                "variables": {k: v for k, v in plain_variables(experiment).items() if k in names},
                "python_arguments": [key for key in model.arguments if key not in plain],
            },
            train=masked(train.model_dump(mode="json", include=_TRAIN_KEYS)),
            **described,
        )

    def describe_task(
        self, saved_arguments: Mapping[str, Any], frozen: Mapping[str, str], compiled: bool = False
    ) -> None:
        """Add what is known once the task is built. `frozen` is what the weights leave out."""
        if compiled:
            self._shared = f"{self._shared},\n{_lines(compiled=True)}"
        parts: dict[str, Any] = {}
        if saved_arguments:
            parts["saved_arguments"] = dict(saved_arguments)
        if frozen:
            parts["frozen"] = dict(frozen)
        if parts:
            self._format = FORMAT_WITH_PARTS
            self._shared = f"{self._shared},\n{_lines(**parts)}"

    def write(
        self, folder: Folder, weights: bytes, step: int, metrics: Mapping[str, float]
    ) -> None:
        varying = _lines(
            format=self._format, step=step, metrics=dict(metrics), crc32=checksum(weights)
        )
        description = f"{{\n{varying},\n{self._shared}\n}}\n".encode()
        folder.write_together({WEIGHTS: weights, DESCRIPTION: description})


def _lines(**members: Any) -> str:
    """Encode members of a JSON object, one to a line. `json.dumps(indent=…)` is far slower."""
    return ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in members.items())
