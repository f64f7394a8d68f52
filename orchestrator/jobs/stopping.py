"""Both ends of `orchestrator stop`: the terminal that asks, and the job that obeys."""

import contextlib
import signal
import time
from collections.abc import Callable

from orchestrator.control.events import StopRequested
from orchestrator.errors import InputError, RunError
from orchestrator.jobs.signals import Signals
from orchestrator.runs import stop_requests
from orchestrator.runs.journal import Follower, Journal, current_state, read_state
from orchestrator.runs.lock import is_driven
from orchestrator.runs.state import ENDED, JobState
from orchestrator.storage import Folder

PATIENCE_SECONDS = 30
"""How long `stop` waits to see the end. The request stands after that."""


class StopRequests:
    """Reads requests inside the job. It interrupts the job, or passes on a trial's stop."""

    def __init__(self, run: Folder, journal: Journal, signals: Signals) -> None:
        self._run, self._journal, self._signals = run, journal, signals
        self._read: list[str | None] = []
        """The files of these requests stay until the journal has their outcome, for a resume."""
        self._poll_at = 0.0

    def poll(self) -> list[StopRequested]:
        if time.monotonic() < self._poll_at:
            return []
        self.close()
        with contextlib.suppress(OSError):  # The next poll tries again.
            self._read = list(stop_requests.pending(self._run))
        self._poll_at = time.monotonic() + _poll_seconds(self._run)
        if None in self._read and not self._signals.received:
            self._journal.record("notice", text="Interrupted by `orchestrator stop`.")
            self._signals.received = signal.SIGINT
        return [StopRequested(key) for key in self._read if key is not None]

    def close(self) -> None:
        read, self._read = self._read, []
        with contextlib.suppress(OSError):
            for key in read:
                stop_requests.remove(self._run, key)


def stop_job(run: Folder) -> str:
    """Interrupt a running job, and return the outcome as a line for the user."""
    read_state(run)  # for its error, if the folder holds no run
    if not is_driven(run):
        return f"Nothing to stop: the job is {current_state(run).status}."
    _ask(run, None)
    if not _wait_until(lambda: not is_driven(run), run):
        unread = None in stop_requests.pending(run)
        doing = "has not read the request yet" if unread else "is still writing its checkpoints"
        return f"The job {doing}. Follow it with `orchestrator status --watch`."
    stop_requests.remove(run, None)
    state = current_state(run)
    if state.status != "interrupted":
        return f"Nothing to stop: the job has just {state.status}."
    return "The job is interrupted. `orchestrator resume` goes on with it."


def stop_trial(run: Folder, number: int | str) -> str:
    """Stop one trial for good, and return the outcome as a line for the user."""
    state, key = current_state(run), str(number)
    if key not in state.trials:
        count = len(state.searched)
        if count > 1:
            known = f"Trials 0 to {count - 1} have begun."
        elif count == 1:
            known = "Only trial 0 has begun."
        else:
            known = "None has begun."
        raise InputError(f"--trial: there is no trial {key} in {run}. {known}")
    if (status := state.trials[key].status) in ENDED:
        return f"Nothing to stop: trial {key} has ended already ({status})."
    if not is_driven(run):
        raise InputError(
            f"Trial {key} cannot be stopped, because the job is {state.status}. Resume it first."
        )
    _refuse_losing_a_single_run(state)
    _ask(run, key)
    follower = Follower(run)
    _wait_until(lambda: not is_driven(run) or key not in follower.catch_up().unfinished, run)
    state = current_state(run)
    trial = state.trials[key]
    if trial.status == "stopped":
        return f"Trial {key} is stopped, at step {trial.steps}."
    if trial.status in ENDED:
        return f"Trial {key} has {trial.status} before it could be stopped."
    if trial.stop_requested:
        return f"Trial {key} has been told to stop, and has not ended yet."
    if is_driven(run):
        return "The job has not read the request yet. Follow it with `orchestrator status --watch`."
    raise RunError(f"Trial {key} was not stopped: the job ended first, and is {state.status}.")


def _refuse_losing_a_single_run(state: JobState) -> None:
    if state.kind == "train" and (state.folds or not state.ranked()):
        lack = "all its folds" if state.folds else "a validation"
        raise InputError(
            f"--trial would end this run for good, and without {lack} it has no model to keep. "
            "Leave --trial out to interrupt it."
        )


def _ask(run: Folder, trial: str | None) -> None:
    try:
        stop_requests.ask(run, trial)
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot write the request to stop in {run}: {cause}.") from None


def _wait_until(condition: Callable[[], bool], run: Folder) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_poll_seconds(run))
    return True


def _poll_seconds(run: Folder) -> float:
    """Return the pause between polls. It is longer for an object store, where each one costs."""
    return 0.25 if run.local else 2.0
