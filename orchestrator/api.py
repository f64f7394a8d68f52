"""The functions behind the commands. Each imports what it needs, so that mistakes fail fast."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from orchestrator.config.experiment import Experiment
from orchestrator.jobs.start import Location, start_job
from orchestrator.runs.journal import current_state
from orchestrator.runs.result import Result, result_of
from orchestrator.storage import Folder

if TYPE_CHECKING:
    from orchestrator.inference.predictor import Predictor


def train(
    experiment: Experiment,
    out: Location | None = None,
    *,
    address: str | None = None,
    quiet: bool = False,
    in_process: bool = False,
    priority: int = 0,
) -> Result:
    """Train one model into the folder or URI `out`, and return a `Result`.

    `address` names a Ray cluster, in whose queue a higher `priority` goes first. With
    `in_process` the model trains in this process, without Ray.

    Raises `InputError` for a mistake, `RunError` if the run fails, and `KeyboardInterrupt`
    after a signal. The last two carry the job's `result`.
    """
    return start_job("train", experiment, out, address, quiet, in_process, priority)


def sweep(
    experiment: Experiment,
    out: Location | None = None,
    *,
    address: str | None = None,
    quiet: bool = False,
    in_process: bool = False,
    priority: int = 0,
) -> Result:
    """Search the experiment's hyperparameters, and return a `Result`.

    The arguments and errors are those of `train`, but a sweep fails only if no trial succeeds.
    """
    return start_job("sweep", experiment, out, address, quiet, in_process, priority)


def status(directory: Location) -> Result:
    """Return a job's `Result` so far, while it runs or afterwards."""
    run = Folder.at(directory)
    return result_of(current_state(run), run)


def load(directory: Location, model: str | Callable[..., Any] | None = None) -> "Predictor":
    """Return a `Predictor` for the best model of a run, or for a folder such as `run/last`.

    `model` is the class or function to build it with, where that was defined in a notebook.
    Loading runs the model's own code, so load only runs that you trust.
    """
    from orchestrator.inference.predictor import Predictor

    return Predictor(directory, model, _connect)


def _connect(address: str | None, say: Callable[[str], None]) -> AbstractContextManager[object]:
    from orchestrator.cluster.connect import connect

    return connect(address, say)
