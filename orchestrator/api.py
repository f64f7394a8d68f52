"""The functions behind the commands. Each imports what it needs, so that mistakes fail fast."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.tracking import layout, lock
from orchestrator.tracking.folders import new_folder, refuse_taken
from orchestrator.tracking.journal import read_state
from orchestrator.tracking.mlflow_uri import tracking_uri
from orchestrator.tracking.result import Result, result_of
from orchestrator.tracking.state import JobState
from orchestrator.tracking.status import current_state
from orchestrator.tuning import resuming
from orchestrator.tuning.preflight import preflight

if TYPE_CHECKING:
    from orchestrator.inference.predictor import Predictor

Location = str | os.PathLike[str]


def train(
    experiment: Experiment,
    out: Location | None = None,
    *,
    address: str | None = None,
    quiet: bool = False,
) -> Result:
    """One run, into the folder or URI `out`. The `sweep` section is ignored.

    Raises `InputError` for a mistake, `RunError` if the run fails, and `KeyboardInterrupt`
    after a signal. The last two carry the job's `result`.
    """
    return _start("train", experiment, out, address, quiet)


def sweep(
    experiment: Experiment,
    out: Location | None = None,
    *,
    address: str | None = None,
    quiet: bool = False,
) -> Result:
    """A search with ASHA. Raises as `train` does, but only if no trial succeeds."""
    return _start("sweep", experiment, out, address, quiet)


def resume(
    directory: Location,
    overrides: Iterable[str] = (),
    *,
    address: str | None = None,
    quiet: bool = False,
    model: Callable[..., Any] | None = None,
    data: Any = None,
) -> Result:
    """Go on with an interrupted job, or extend a sweep with `sweep.trials=N`.

    A job that was given Python objects needs them again: `model` is the class, and `data` the
    training data or a mapping with `train`, `validation` and `test`.
    """
    run = Folder.at(directory)
    read_state(run)  # before the lock makes a folder of a misspelt name
    splits = data if isinstance(data, Mapping) else {"train": data}
    objects = {"model.name": model} | {f"data.{split}": rows for split, rows in splits.items()}
    with lock.drive(run):
        state = read_state(run)
        given = {key: value for key, value in objects.items() if value is not None}
        experiment = resuming.continued_experiment(state, run, overrides, given)
        uri = resuming.continued_tracking_uri(state, experiment)
        from orchestrator.inference.code import locate_code, snapshot_code

        if resuming.takes_mended_code(state):
            snapshot_code(experiment, run)
        located = locate_code(experiment, run)
        preflight(located, state.kind)
        resuming.refuse_changed_data(state, located)
        from orchestrator.tuning.job import Job

        return Job(experiment, run, state, uri).run(address, quiet)


def status(directory: Location) -> Result:
    """How a job stands, while it runs or afterwards."""
    run = Folder.at(directory)
    return result_of(current_state(run), run)


def report(directory: Location) -> str:
    """Write the job's `report.html` again. Returns where it is."""
    from orchestrator.report.page import write_report

    run = Folder.at(directory)
    write_report(current_state(run), run)
    return str(run / layout.REPORT)


def load(directory: Location, model: str | Callable[..., Any] | None = None) -> "Predictor":
    """The best model of a run folder or URI, or the model of a folder such as `run/last`.

    `model` is the class or function to build it with, where that was defined in a notebook.
    Loading runs the model's own code, so load only runs that you trust.
    """
    from orchestrator.inference import predictor

    return predictor.load(directory, model, _connect)


def _connect(address: str | None, say: Callable[[str], None]) -> AbstractContextManager[bool]:
    from orchestrator.cluster.connect import connect

    return connect(address, say)


def _start(
    kind: str, experiment: Experiment, out: Location | None, address: str | None, quiet: bool
) -> Result:
    if not isinstance(experiment, Experiment):
        raise InputError(f"{kind} takes an Experiment; make one with Experiment.from_file(...).")
    if out is not None:
        refuse_taken(Folder.at(out))
    uri = tracking_uri(experiment.tracking)
    preflight(experiment, kind)
    from orchestrator.tuning.job import Job

    run = new_folder(experiment.name) if out is None else Folder.at(out)
    with lock.drive(run):
        refuse_taken(run)
        return Job(experiment, run, JobState(kind=kind), uri).run(address, quiet)
