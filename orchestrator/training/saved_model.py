"""The task of a model folder, rebuilt with the user's code as that was when it was trained."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.checkpoint import frozen
from orchestrator.checkpoint.model_folder import (
    DESCRIPTION,
    WEIGHTS,
    checksum,
    read_description,
    read_file,
    whole_description,
)
from orchestrator.checkpoint.weights import from_bytes, load_weights
from orchestrator.config import lossless, paths, variables
from orchestrator.config.model import ModelConfig
from orchestrator.config.references import SHIPPED_MODELS
from orchestrator.config.train import TrainConfig
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.redact import MASK
from orchestrator.storage import Folder
from orchestrator.task import Position, Task
from orchestrator.training.build import build_task, own_module
from orchestrator.training.choose_strategy import strategy_for
from orchestrator.training.contract import TrialData
from orchestrator.training.devices import choose_device
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import evaluating, placed_batches
from orchestrator.training.randomness import keeping_random_state, seed_all
from orchestrator.training.records import finite
from orchestrator.usercode.modules import Project, active
from orchestrator.usercode.resolving import resolve
from orchestrator.usercode.snapshot import code_as_trained

if TYPE_CHECKING:
    from orchestrator.config.experiment import Experiment

HOOKS = ("transform", "collate")


@dataclass(frozen=True)
class SavedModel:
    task: Task
    """The task is on the CPU, in eval mode."""
    info: DataInfo
    preprocessing: Mapping[str, Any]
    train: TrainConfig
    """This has the run's loss, metrics and batch size. The other settings are the defaults."""
    step: int
    metrics: Mapping[str, float]
    projects: Sequence[Project]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turn gradients off, and have the user's imports mean what they did in training."""
        with active(self.projects), evaluating(self.task):
            yield


def hook_references(settings: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each hook's key, and the mapping and the key under which its reference lies."""
    for key in filter(settings.get, HOOKS):
        if isinstance(settings[key], str):
            yield key, settings, key
        else:
            yield key, settings[key], "name"


def load_model(folder: Folder, model: str | Callable[..., Any] | None = None) -> SavedModel:
    """Rebuild the model of a `best/` or `last/` folder. `model` replaces its stored reference."""
    stored = read_description(folder)
    described, preprocessing = stored["model"], stored["preprocessing"]
    projects: list[Project] = []
    if model is None:
        described["name"] = code_as_trained(described["name"], folder, projects)
    for _, holder, name in hook_references(preprocessing.get("settings", {})):
        holder[name] = code_as_trained(holder[name], folder, projects)
    for named in (stored["train"].get("loss"), *stored["train"].get("metrics", ())):
        if isinstance(named, dict):
            named["name"] = code_as_trained(named["name"], folder, projects)
    info = DataInfo.from_json(stored["data"])
    train = TrainConfig.model_validate(stored["train"])
    with active(projects):
        factory = _stored_factory(described, folder) if model is None else model
        arguments = _stored_arguments(described, folder, bound=getattr(model, "keywords", {}))
        arguments |= stored.get("saved_arguments", {})
        config = ModelConfig.model_construct(name=factory).model_copy(update=arguments)
        task = build_task(config, info, train, stored["seed"])
        _restore(task, folder, stored)
    return SavedModel(task, info, preprocessing, train, stored["step"], stored["metrics"], projects)


@contextmanager
def running_best(
    experiment: "Experiment", info: DataInfo, run: Folder, group: ProcessGroup, name: str = "best"
) -> Iterator[Task]:
    """Put a run's best model on its device, in the process that holds the run's settings."""
    device = choose_device(experiment.train.device, group)
    task = _rebuilt(experiment, info, run / name)
    with keeping_random_state(device), evaluating(task.to(device)):
        seed_all(experiment.seed, device)
        yield task


def score_test(experiment: "Experiment", data: TrialData, run: Folder) -> dict[str, float]:
    """Return the `test/…` metrics of the run's best model. Every rank calls this."""
    if not data.test:
        return {}
    group = ProcessGroup.current()
    task = _rebuilt(experiment, data.info, run / "best")
    device = choose_device(experiment.train.device, group)
    strategy = strategy_for(experiment, task, group, device)
    with keeping_random_state(device):
        seed_all(experiment.seed, device)
        metrics = strategy.evaluate(task, placed_batches(task, data.test, experiment.train, group))
    return finite({f"test/{name}": value for name, value in metrics.items()})


def _rebuilt(experiment: "Experiment", info: DataInfo, folder: Folder) -> Task:
    stored = read_description(folder)
    # In the stored class weights, `balanced` has been worked out.
    train = experiment.train.model_copy(
        update={"class_weights": stored["train"].get("class_weights")}
    )
    model = experiment.model.model_copy(update=stored.get("saved_arguments", {}))
    task = build_task(model, info, train, experiment.seed)
    _restore(task, folder, stored)
    return task


def _restore(task: Task, folder: Folder, description: Mapping[str, Any]) -> None:
    """Give a task the folder's weights and its position in the run, ready for evaluation."""
    source = str(folder / WEIGHTS)
    content = read_file(folder, WEIGHTS)
    left_out = frozen.read(folder, description.get("frozen", {}))
    load_weights(own_module(task), from_bytes(content, source) | left_out, source)
    # Looked at again, since a running job may have replaced both files meanwhile.
    if description.get("crc32") not in (None, checksum(content)) and not whole_description(folder):
        raise InputError(
            f"{source} is damaged: it is not as it was written. If you replaced it, remove crc32 "
            f"from {DESCRIPTION}."
        )
    task.position = Position(update=description["step"], total_updates=description["total_steps"])
    task.eval()


def _stored_arguments(stored: Mapping[str, Any], folder: Folder, bound: Container[str]) -> Any:
    """Return the stored arguments, without the secrets that the caller has `bound` to the class."""
    arguments = lossless.unpack(stored["arguments"])
    for key in paths.masked_keys("model", arguments):
        name = key.split(".")[1]
        if name not in bound:
            raise InputError(
                f"{key} held a secret, which is not stored. In {folder / DESCRIPTION} write "
                f"${{env:NAME}} for its {MASK}, and set that variable. Or from Python give "
                f"model=functools.partial(YourClass, {name}=…)."
            )
        arguments.pop(name, None)
    return variables.expand(variables.fill(arguments, stored.get("variables", {})), "model")


def _stored_factory(stored: Mapping[str, Any], folder: Folder) -> Callable[..., Any]:
    advice = "From Python, give the class or function as `model=`."
    unsaved = stored["python_arguments"]
    if unsaved:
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
