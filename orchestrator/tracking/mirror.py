"""Keeping MLflow in step with the journal. This is the driver's end, and imports no MLflow."""

import logging
import os
import sys
import time
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path

from orchestrator import sidecar
from orchestrator.redact import without_secrets
from orchestrator.runs.journal import Journal
from orchestrator.storage import Folder
from orchestrator.tracking import rounds
from orchestrator.tracking.outcome import Outcome

logger = logging.getLogger(__name__)

_VOLATILE = ("RAY_", "TORCH", "KMP_", "PYTHONBREAKPOINT", "PYTEST_")
"""Variables that other libraries set as they go, and that mean nothing to MLflow."""
_ROUND_SECONDS = 0.5
_SLOW_ROUND_SECONDS = 5.0
"""Rounds are this far apart after a problem, and in an object store, where requests cost."""
_RESTART_SECONDS = 60.0
_LAST_TRIES = 2
_LAST_TRIES_IF_THROTTLED = 12


def warm_up(uri: str) -> None:
    """Have MLflow imported for a job that is about to begin. No store is touched."""
    if process := _prepared_process(uri):
        process.release()


def take_process() -> sidecar.Sidecar:
    """Take a sidecar with this job's variables and plugins, which MLflow reads only once."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_VOLATILE)}
    files = (file for path in sys.path for file in Path(path).glob("*-info/entry_points.txt"))
    plugins = {file for file in files if b"[mlflow." in file.read_bytes()}
    return sidecar.take("mlflow", setup=(variables, plugins))


def _prepared_process(uri: str) -> sidecar.Sidecar | None:
    try:
        process = take_process()
    except OSError:  # The first round meets it again, and tells the user.
        return None
    process.submit(rounds.prepare, uri)
    return process


class Mirror:
    """Has a sidecar send what the journal's files hold, in rounds. Only `close` waits for it.

    All calls come from the thread that records in the journal.
    """

    def __init__(self, uri: str, journal: Journal, run: Folder) -> None:
        self._uri, self._journal, self._run = uri, journal, run
        self._round: Future[Outcome] | None = None
        self._due = 0.0
        self._started = False
        journal.sync()  # A job that has started over must not be taken for the earlier one.
        self._process = _prepared_process(uri)

    def poll(self) -> None:
        """Record what the last round has brought, and begin the next when that is due.

        Until the first call no store is touched, so a job that is refused leaves no run.
        """
        if self._round and self._round.done():
            outcome = self._end_round()
            if outcome.delay:
                self._journal.notice(outcome.delay)
            self._due = time.monotonic() + self._pause_after(outcome)
        if not self._round and time.monotonic() >= self._due:
            self._begin_round(last=False)

    def close(self) -> str | None:
        """Send what is left, with a few retries. Return the problem if not all has arrived."""
        self._journal.sync()
        has_just_failed = self._round and self._end_round().delay
        tries = 1 if has_just_failed else 0
        while True:
            self._begin_round(last=True)
            outcome = self._end_round()
            tries += 1
            most_tries = _LAST_TRIES_IF_THROTTLED if outcome.is_throttled else _LAST_TRIES
            if not outcome.problem or tries >= most_tries:
                break
            if outcome.is_throttled:
                time.sleep(_SLOW_ROUND_SECONDS)
        self.abandon()
        return outcome.problem

    def withdraw(self) -> None:
        """Close, but if no round has begun, leave no run in the store."""
        if self._started:
            self.close()

    def abandon(self) -> None:
        """Stop at once, and send nothing more."""
        if self._process and self._round and not self._round.done():
            self._process.kill()
        elif self._process:
            self._process.submit(rounds.forget, self._run)
            self._process.release()
        self._process = self._round = None

    def _begin_round(self, last: bool) -> None:
        self._started = True
        try:
            self._process = self._process or take_process()
        except OSError as error:
            self._round = Future()
            self._round.set_exception(error)
        else:
            self._round = self._process.submit(rounds.send, self._uri, self._run, last)

    def _end_round(self) -> Outcome:
        """Wait for the current round, and record its outcome."""
        assert self._round
        if (error := self._round.exception()) is None:
            outcome = self._round.result()
        else:  # The process has died, or cannot import MLflow.
            logger.warning("The process that writes to MLflow has failed.", exc_info=error)
            if isinstance(error, BrokenExecutor):
                cause = "it was ended"
            else:
                cause = without_secrets(repr(error))
            problem = f"The process that writes to MLflow has failed: {cause}."
            outcome = Outcome(problem=problem, delay=f"{problem} The record will be sent later.")
            if self._process:
                self._process.kill()
            self._process = None
        self._round = None
        self._record(outcome)
        return outcome

    def _record(self, outcome: Outcome) -> None:
        if outcome.printed:
            logger.warning("%s", without_secrets(outcome.printed.rstrip()))
        state = self._journal.state
        for key, run_id in outcome.run_ids.items():
            if run_id != (state.trials[key] if key else state).mlflow_run_id:
                self._journal.record("mlflow", trial=key, run_id=run_id)
        for text in outcome.notices:
            self._journal.notice(text)

    def _pause_after(self, outcome: Outcome) -> float:
        if not self._process:
            return _RESTART_SECONDS
        return _ROUND_SECONDS if self._run.local and not outcome.problem else _SLOW_ROUND_SECONDS
