"""A model folder: the weights, and the description that rebuilds what they fit. Loads no torch."""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.config import lossless
from orchestrator.config.model import ModelConfig
from orchestrator.config.references import describe
from orchestrator.config.train import LOSS_KEYS, TrainConfig
from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.storage import Folder

FORMAT = 1
"""Of every JSON file that the trainer writes."""
WEIGHTS = "model.safetensors"
DESCRIPTION = "model.json"
_TRAIN_KEYS = {*LOSS_KEYS, "batch_size", "grad_accum_steps", "metric", "mode"}


def find_model(place: Folder, key: str | None = None) -> Folder:
    """A run's `best/`, or `place` if it is a model folder. `key` is the setting that names it."""
    for folder in (place / "best", place):
        if folder.exists(DESCRIPTION) or folder.exists(WEIGHTS):
            return folder
    problem = (
        f"There is no model in {place}. A run has one in best/ from its first validation on."
        if place.exists()
        else f"There is no run folder {place}."
    )
    raise InputError(redact(f"{key}: {problem}" if key else problem))


def read_file(folder: Folder, name: str) -> bytes:
    try:
        return folder.read(name)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"There is no saved model in {folder}: it lacks {name}.") from None


def read_description(folder: Folder) -> dict[str, Any]:
    read_file(folder, DESCRIPTION)  # for its message, if there is none
    return folder.read_versioned(DESCRIPTION, FORMAT)


class ModelWriter:
    """Writes the model folders of one run. What they share is encoded once."""

    def __init__(self, model: ModelConfig, train: TrainConfig, **described: Any) -> None:
        """`described` holds the description's other members that last the run, as JSON values."""
        plain = {key: value for key, value in model.arguments.items() if lossless.is_plain(value)}
        self._shared = _lines(
            model={
                "name": describe(model.name),
                "arguments": lossless.pack(lossless.plain(plain, describe)),
                "python_arguments": [key for key in model.arguments if key not in plain],
            },
            train=train.model_dump(mode="json", include=_TRAIN_KEYS),
            **described,
        )

    def write(
        self, folder: Folder, weights: bytes, step: int, metrics: Mapping[str, float]
    ) -> None:
        own = _lines(format=FORMAT, step=step, metrics=dict(metrics))
        folder.write(WEIGHTS, weights)
        folder.write(DESCRIPTION, f"{{\n{own},\n{self._shared}\n}}\n".encode())


def _lines(**members: Any) -> str:
    """Members of a JSON object, one to a line. `json.dumps(indent=…)` is many times slower."""
    return ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in members.items())
