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
    """One run, into the folder or URI `out`. With `in_process` it runs right here, without Ray.

    In a cluster's queue, a higher `priority` goes first.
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
    """A search with ASHA. With `in_process` its trials run right here, in turn, without Ray.

    Raises as `train` does, but only if no trial succeeds.
    """
    return start_job("sweep", experiment, out, address, quiet, in_process, priority)


def status(directory: Location) -> Result:
    """How a job stands, while it runs or afterwards."""
    run = Folder.at(directory)
    return result_of(current_state(run), run)


def load(directory: Location, model: str | Callable[..., Any] | None = None) -> "Predictor":
    """The best model of a run folder or URI, or the model of a folder such as `run/last`.

    `model` is the class or function to build it with, where that was defined in a notebook.
    Loading runs the model's own code, so load only runs that you trust.
    """
    from orchestrator.inference.predictor import Predictor

    return Predictor(directory, model, _connect)


def _connect(address: str | None, say: Callable[[str], None]) -> AbstractContextManager[object]:
    from orchestrator.cluster.connect import connect

    return connect(address, say)
