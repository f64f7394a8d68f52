"""A job from its first event to its last: one process's turn at a run folder."""

import contextlib
import logging
import math
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from orchestrator.config import lossless
from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import objectives_of, plain_variables, ranking_of, resolved_text
from orchestrator.config.space import fits
from orchestrator.control.datasets import cache_for
from orchestrator.errors import InputError, Interrupted, some
from orchestrator.failure import Failure
from orchestrator.jobs import best, detaching
from orchestrator.jobs.background import repeating
from orchestrator.jobs.code_changes import (
    CodePlan,
    code_digests,
    edited_code,
    store_code,
    take_edits,
)
from orchestrator.jobs.execution import Execution, verdict
from orchestrator.jobs.lengthening import lengthening
from orchestrator.jobs.recovery import discard_unrecorded_work
from orchestrator.jobs.resuming import python_arguments
from orchestrator.jobs.search_changes import added_code, plan_search
from orchestrator.jobs.signals import Signals
from orchestrator.jobs.variables import check_digits
from orchestrator.programs.placement import remove_copies
from orchestrator.redact import masked
from orchestrator.report.console import Displays, Progress, open_console
from orchestrator.report.page import write_report
from orchestrator.report.summary import summary
from orchestrator.runs import journal as journals
from orchestrator.runs import layout, permissions
from orchestrator.runs.editable import write_editable
from orchestrator.runs.logfile import open_terminal, quiet_terminal
from orchestrator.runs.provenance import owner, provenance
from orchestrator.runs.result import Result, result_of
from orchestrator.runs.state import JobState
from orchestrator.search.start_from import read_start
from orchestrator.storage import Folder
from orchestrator.tracking.mirror import Mirror
from orchestrator.usercode.frozen_project import WITHHELD, read_frozen
from orchestrator.usercode.snapshot import snapshot_code

logger = logging.getLogger(__name__)

_RESULT_SECONDS = 5
_RESULT_SHARE = 0.01
"""The most of the driver's time that rewriting result.json may take, however many the trials."""
_REPORT_SECONDS, _REPORT_SHARE = 5.0, 0.02
_DETACH_SECONDS = 15
"""How long `--detach` waits for the data to be prepared, in which that may still be refused."""


class Job:
    """One process's turn at a job. The caller holds the folder's lock."""

    def __init__(
        self,
        experiment: Experiment,
        run: Folder,
        state: JobState,
        tracking_uri: str | None,
        confirm: Callable[[], None],
        code: CodePlan | None = None,
    ) -> None:
        """For a new job, `state` is empty apart from its `kind`."""
        self._experiment, self._run, self._state, self._uri = experiment, run, state, tracking_uri
        self._new = not state.id
        self._code = code or CodePlan(experiment)
        self._restoring = self._wrote_settings = False
        self._written_result: dict[str, Any] | None = None
        self._journal = journals.Journal(run, state, confirm)
        self._follower = journals.Follower(run)
        self._confirm = confirm
        self._mirror: Mirror | None = None
        self._result_due = self._reported = 0.0
        self._detach_at = math.inf

    def run(
        self, address: str | None, quiet: bool, in_process: bool = False, priority: int = 0
    ) -> Result:
        """Run the job. Every ending but `finished` raises, after the record is complete."""
        with Signals() as signals, self._terminal(quiet, in_process) as progress:
            self._open(priority, in_process)
            error: BaseException | None
            try:
                with repeating(
                    "Writing the report", self._refresh_report, _REPORT_SECONDS, _REPORT_SHARE
                ):
                    tick = partial(self._tick, progress)
                    experiment = self._experiment if self._code.is_frozen else self._code.located
                    execution = Execution(experiment, self._journal, self._run, signals, tick)
                    execution.run(address, in_process, self._before_training)
                error = verdict(self._state)
                if not error:
                    detaching.let_go(self._run)
            except KeyboardInterrupt as raised:
                error = raised
            except Exception as raised:
                logger.warning("The job ended with an exception.", exc_info=True)
                error = raised
            progress.close()
            remove_copies()
            if isinstance(error, KeyboardInterrupt):
                signals.received = signals.received or signal.SIGINT
            try:
                return self._close(error, signals.received if error else None, progress)
            finally:
                if self._mirror:  # It is still at work if the record could not be closed.
                    self._mirror.abandon()

    @contextlib.contextmanager
    def _terminal(self, quiet: bool, shared: bool) -> Iterator[Displays]:
        """Show progress. A terminal that is `shared` with the user's code gets no live display."""
        terminal = open_terminal if shared else quiet_terminal
        with terminal(self._run, self._confirm) as streams:
            out = open_console(streams.out, quiet=quiet)
            err = open_console(streams.err, quiet=quiet)
            log = open_console(streams.log)
            progress = Displays(
                Progress(self._state, out, err, live=not shared),
                Progress(self._state, log, log, live=False),
            )
            self._journal.listeners.append(progress.on_event)
            with contextlib.closing(progress), contextlib.closing(self._journal):
                yield progress

    def _open(self, priority: int, in_process: bool) -> None:
        """Record that this process has started or resumed the job, and with which settings."""
        experiment = self._experiment
        notices = self._create() if self._new else []
        search = plan_search(self._state, experiment)
        notices += search.notices
        if search.is_changed and (added := added_code(experiment, self._run)):
            snapshot_code(experiment, self._run, only=added)
        failed = [t for t in self._state.trials.values() if self._state.deserves_retry(t)]
        # The space may have been narrowed so as to leave out what fails.
        reopened = [trial.key for trial in failed if fits(experiment.sweep.space, trial.draw)]
        longer = lengthening(self._state, experiment, self._run)
        self._restoring = best.needs_restoring(self._state, self._run)
        if longer or self._restoring:
            reopened += [t.key for t in self._state.searched if t.status == "completed"]
        self._journal.record(
            "opened",
            settings=lossless.pack(masked(experiment._json())),
            name=experiment.name,
            values=plain_variables(experiment),
            check_digits=check_digits(experiment, self._state.salt),
            folder=str(self._run),
            planned=search.planned,
            further_starts=search.further_starts,
            inherited=search.inherited,
            tracking_uri=self._uri,
            owner=owner(),
            priority=priority,
        )
        if not in_process:
            self._journal.record("waiting", reason="It is starting.", queued=False)
        if longer:
            self._journal.record("notice", text=longer)
        for text in self._state.damage:
            self._journal.notice(text)
        edited = [] if self._new else edited_code(experiment, self._run)
        if kept := [file for file in edited if file not in self._code.edited_files]:
            have = "has" if len(kept) == 1 else "have"
            notices.append(f"{some(kept)} {have} changed. The job keeps to its own copy, in code/.")
        for text in notices:
            self._journal.record("notice", text=text)
        for key in reopened:
            self._journal.record("reopened", trial=key)
        self._journal.sync()  # first, so that a kill leaves no settings without a job
        if self._new:
            self._write_settings(experiment)
        self._write_result()
        if not self._code.starts_over:
            self._open_mirror()

    def _create(self) -> list[str]:
        """Store a new job's code and record its first event. Return notices for the user."""
        experiment, kind = self._experiment, self._state.kind
        start = read_start(experiment) if kind == "sweep" else {}
        notices = store_code(experiment, self._run)
        metric, mode = ranking_of(experiment, kind)
        self._journal.record(
            "job",
            format=journals.FORMAT,
            id=uuid.uuid4().hex,
            kind=kind,
            metric=metric,
            mode=mode,
            objectives=list(objectives_of(experiment, kind).items()),
            **start,
            written_choices=experiment._written_choices,
            provenance=provenance(experiment),
            python_arguments=python_arguments(experiment),
            code_digests=code_digests(experiment),
        )
        return notices

    def _before_training(self) -> None:
        """A resume changes the folder only here, when the cluster can no longer refuse it."""
        self._detach_at = time.monotonic() + _DETACH_SECONDS
        if not self._experiment.run:
            self._make_cache_private()
        if self._new:
            return
        take_edits(self._code, self._experiment, self._journal, self._run)
        if self._code.starts_over:
            self._open_mirror()
        if self._restoring:
            best.set_damaged_model_aside(self._run)
            self._journal.record("notice", text="The model in best/ is damaged, and is restored.")
        if again := discard_unrecorded_work(self._state, self._run):
            text = f"The journal lacks the end of trial {', '.join(again)}, to be run again."
            self._journal.record("notice", text=text)
        self._write_settings(self._experiment)

    def _write_settings(self, experiment: Experiment) -> None:
        content = resolved_text(experiment).encode()
        write_editable(self._run, layout.EXPERIMENT, content, keep_edits=False)
        self._wrote_settings = True

    def _make_cache_private(self) -> None:
        """Close the cache to other users, since it holds the rows of the data."""
        if cache := cache_for(self._run).local:
            permissions.make_private_folder(cache)

    def _open_mirror(self) -> None:
        if self._uri:
            self._mirror = Mirror(self._uri, self._journal, self._run)

    def _tick(self, progress: Displays) -> None:
        if self._mirror and (self._state.data or self._state.has_worked):
            self._mirror.poll()
        if self._state.data or self._state.runs_program or time.monotonic() > self._detach_at:
            detaching.let_go(self._run)
        progress.tick()
        written = self._written_result or {}
        reason_changed = self._state.reason != written.get("reason")
        if reason_changed or time.monotonic() > self._result_due:
            self._write_result()

    def _refresh_report(self) -> None:
        """Rewrite the report from a separate state, so that no trial waits for the journal."""
        if self._state.updated != self._reported:
            state = self._follower.catch_up()
            self._confirm()
            write_report(state, self._run)
            self._reported = state.updated

    def _write_result(self) -> Result:
        began = time.monotonic()
        result = result_of(self._state, self._run)
        if (document := result.to_dict()) != self._written_result:
            self._run.write_json(layout.RESULT, document)
            self._written_result = document
        self._result_due = began + max(_RESULT_SECONDS, (time.monotonic() - began) / _RESULT_SHARE)
        return result

    def _close(self, error: BaseException | None, received: int | None, shown: Displays) -> Result:
        """Complete the record, and then return the result or raise what ended the job."""
        failure = Failure.of(error) if error else None
        is_refused = isinstance(error, InputError) and not received
        is_outage = failure is not None and failure.cause == "storage"
        message = str(failure) if failure and not received else None

        if error and is_refused and self._can_undo_start():
            self._undo_start(error)
            raise error
        if is_refused and not self._new and not self._state.has_worked:
            self._record_refusal(message)
        elif not error:
            self._record_end("finished", message)
        elif received or is_outage or self._has_paused_trial():
            self._record_end("interrupted", message)
        else:
            self._record_end("failed", message)
        result = self._publish(shown, is_outage)

        if message and detaching.has_let_go():
            shown.say(f"Error: {message}", "red")
        if not is_refused and not is_outage:
            shown.show(summary(self._state, self._run))
        if received:
            raise Interrupted(received, result)
        if not error:
            return result
        if failure and is_outage:
            error = failure.as_error()
        if self._state.status != "finished":
            vars(error)["result"] = result
        raise error

    def _has_paused_trial(self) -> bool:
        """Return whether a trial was paused for a reason that the user can mend and resume."""
        trials = self._state.trials.values()
        return any(trial.status == "pending" and trial.reason for trial in trials)

    def _record_end(self, status: str, message: str | None) -> None:
        self._journal.record("closed", status=status, error=message)
        self._journal.sync()
        self._write_settings(self._experiment)

    def _record_refusal(self, message: str | None) -> None:
        """Leave a job as it was before a resume that was refused."""
        self._journal.record("refused", error=message)
        if self._wrote_settings:
            self._write_settings(Experiment._checked(self._state.settings))

    def _publish(self, shown: Displays, is_outage: bool) -> Result:
        """Bring result.json, the report and MLflow up to date with the ended job."""
        self._journal.sync()
        self._write_result()
        try:
            write_report(self._state, self._run)
        except Exception as problem:  # The job's own outcome matters more.
            logger.exception("The report could not be written.")
            if not is_outage:
                shown.say(f"The report could not be written: {problem}", "yellow")
        if self._mirror and (unsent := self._mirror.close()):
            shown.say(
                f"MLflow's record is incomplete: {unsent}\n"
                "`orchestrator resume` on the run folder sends the rest.",
                "yellow",
            )
        return self._write_result()

    def _can_undo_start(self) -> bool:
        """Return whether the job is new, and its folder holds nothing that is worth keeping."""
        if not self._new:
            return False
        if detaching.has_let_go():
            return False  # The folder is the only place for the error.
        if self._state.runs_program and self._state.has_worked:
            return False  # Code that trains by itself may have done much without a report.
        return not any(trial.steps for trial in self._state.trials.values())

    def _undo_start(self, error: BaseException) -> None:
        """Bad input stopped the job before its first update: leave the folder free for another."""
        self._journal.record("closed", status="failed", error=str(error))
        if self._mirror:
            self._mirror.withdraw()
        self._journal.close()
        project = read_frozen(self._experiment, self._run)
        for name in (journals.FOLDER, *layout.OURS):
            self._run.remove(name)
        if project:
            (self._run / WITHHELD).remove(project.copies)
