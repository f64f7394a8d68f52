"""A model folder: `model.safetensors`, and the `model.json` that rebuilds what it fits."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.checkpoint.formats import FORMAT, check_format
from orchestrator.checkpoint.weights import from_bytes, load_weights
from orchestrator.config import lossless
from orchestrator.config.references import SHIPPED_MODELS, describe
from orchestrator.config.train import LOSS_KEYS, TrainConfig
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.task import Position, Task
from orchestrator.training.build import make_task, own_module
from orchestrator.training.contract import TrialData
from orchestrator.usercode.resolving import resolve

if TYPE_CHECKING:
    from orchestrator.config.experiment import Experiment

WEIGHTS = "model.safetensors"
DESCRIPTION = "model.json"
_TRAIN_KEYS = {*LOSS_KEYS, "batch_size", "grad_accum_steps", "metric", "mode"}


@dataclass(frozen=True)
class SavedModel:
    task: Task
    """On the CPU, in eval mode."""
    info: DataInfo
    preprocessing: Mapping[str, Any]
    train: TrainConfig
    """The loss, the ranking metric and the batch size; the other settings are the defaults."""
    step: int
    metrics: Mapping[str, float]


class ModelWriter:
    """Writes the model folders of one run. What they share is encoded once."""

    def __init__(self, experiment: "Experiment", data: TrialData, total_steps: int) -> None:
        arguments = experiment.model.arguments
        plain = {key: value for key, value in arguments.items() if lossless.is_plain(value)}
        model = {
            "name": describe(experiment.model.name),
            "arguments": lossless.pack(lossless.plain(plain, describe)),
            "python_arguments": [key for key in arguments if key not in plain],
        }
        self._shared = _lines(
            total_steps=total_steps,
            seed=experiment.seed,
            model=model,
            train=experiment.train.model_dump(mode="json", include=_TRAIN_KEYS),
            data=data.info.to_json(),
            preprocessing=dict(data.preprocessing),
        )

    def write(
        self, folder: Folder, weights: bytes, step: int, metrics: Mapping[str, float]
    ) -> None:
        own = _lines(format=FORMAT, step=step, metrics=dict(metrics))
        folder.write(WEIGHTS, weights)
        folder.write(DESCRIPTION, f"{{\n{own},\n{self._shared}\n}}\n".encode())


def load_model(folder: Folder, model: str | Callable[..., Any] | None = None) -> SavedModel:
    """Rebuild the model of a `best/` or `last/` folder. `model` replaces its stored reference."""
    stored = read_description(folder)
    info = DataInfo.from_json(stored["data"])
    train = TrainConfig.model_validate(stored["train"])
    name = _stored_factory(stored["model"], folder) if model is None else model
    task = make_task(
        name, lossless.unpack(stored["model"]["arguments"]), info, train, stored["seed"]
    )
    restore(task, folder, stored)
    return SavedModel(task, info, stored["preprocessing"], train, stored["step"], stored["metrics"])


def read_description(folder: Folder) -> dict[str, Any]:
    source = f"{folder / DESCRIPTION}"
    try:
        stored: dict[str, Any] = json.loads(_read(folder, DESCRIPTION))
        check_format(stored, source)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise InputError(f"{source} is damaged, or was not written by this package.") from None
    return stored


def restore(task: Task, folder: Folder, description: Mapping[str, Any]) -> None:
    """Give a task the folder's weights and its place in the run, ready for evaluation."""
    source = f"{folder / WEIGHTS}"
    load_weights(own_module(task), from_bytes(_read(folder, WEIGHTS), source), source)
    task.position = Position(update=description["step"], total_updates=description["total_steps"])
    task.eval()


def _stored_factory(stored: Mapping[str, Any], folder: Folder) -> Callable[..., Any]:
    advice = "From Python, give the class or function as `model=`."
    if unsaved := stored["python_arguments"]:
        raise InputError(
            f"The model in {folder} had arguments that JSON cannot hold: {', '.join(unsaved)}. "
            f"{advice} Bind those to it with functools.partial."
        )
    try:
        return resolve(SHIPPED_MODELS.get(stored["name"], stored["name"]), "model")
    except InputError as error:
        raise InputError(
            f"Cannot find the code of the model in {folder}. {error} {advice}"
        ) from None


def _read(folder: Folder, name: str) -> bytes:
    try:
        return folder.read(name)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"There is no saved model in {folder}: it lacks {name}.") from None


def _lines(**members: Any) -> str:
    """Members of a JSON object, one to a line. `json.dumps(indent=…)` is many times slower."""
    return ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in members.items())
