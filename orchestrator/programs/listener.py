"""The thread that hears the running code: its output, and its calls of `trial.report`."""

import contextlib
import json
import os
import select
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator import trial
from orchestrator.programs.contract import Program, Supervisor
from orchestrator.programs.output import Output
from orchestrator.programs.pausing import RunningCode, Saves
from orchestrator.programs.reports import Reports
from orchestrator.programs.workspace import Workspace

POLL_SECONDS = 0.02
GRACE_SECONDS = 5.0
"""For code that is to end, before the next and harder way to end it."""
_PAUSING_POLL_SECONDS = 0.003
_LEAST_PATIENCE_SECONDS = 30.0
"""For interrupted `resumable` code to come to a point at which it loses nothing."""


@dataclass
class Listener:
    program: Program
    supervisor: Supervisor
    workspace: Workspace
    reports: Reports
    output: Output
    told: bool = False
    """Whether the code has heard that it is to stop."""
    ending_since: float | None = None
    """When it became clear that the trial is to end."""
    code: RunningCode | None = None
    """None for a function."""
    validations: int = 0
    told_to_pause_at: int | None = None
    """The `validations` when the code took it upon itself to leave at the end of its round."""
    _closing: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        watches_saves = self.program.resumable and not self.supervisor.rank
        self._saves = Saves(self.workspace.own_files) if watches_saves else None

    @property
    def facts(self) -> dict[str, Any]:
        files, seed = str(self.workspace.files), self.program.seed
        return {"params": dict(self.program.params), "folder": files, "seed": seed}

    @contextlib.contextmanager
    def listening(
        self,
        read: Callable[[], bytes],
        tick: Callable[[], None] = lambda: None,
        pipe: int | None = None,
    ) -> Iterator[dict[str, str]]:
        """Yields the code's variables. `read` gives the output so far, and does not wait.

        If that comes through a `pipe`, a score is heard at once, before the next save if possible.
        """
        # Not below TMPDIR, as a socket's path must be short.
        with tempfile.TemporaryDirectory(dir="/tmp") as own, socket.socket(socket.AF_UNIX) as door:
            door.bind(f"{own}/trial")
            door.listen()
            self._bell, ear = socket.socketpair()
            thread = threading.Thread(
                target=self._run, args=(door, ear, read, tick, pipe), daemon=True
            )
            thread.start()
            try:
                yield {trial._ADDRESS: f"{own}/trial", trial._WORKERS: str(self.supervisor.workers)}
            finally:
                self._closing.set()
                with socket.socket(socket.AF_UNIX) as knock:
                    knock.connect(f"{own}/trial")
                thread.join()
                self._bell.close()

    def catch_up(self) -> None:
        """For a function's thread. Returns once all that it has printed has had its verdict."""
        with contextlib.suppress(OSError):
            self._bell.sendall(b"?")
            self._bell.recv(1)

    def _run(
        self,
        door: socket.socket,
        ear: socket.socket,
        read: Callable[[], bytes],
        tick: Callable[[], None],
        pipe: int | None,
    ) -> None:
        watched = [door.fileno(), ear.fileno()]
        if pipe is not None and self.program.patterns:
            watched.append(pipe)
        last, busy = False, False
        with ear:
            while not last:
                patience = _PAUSING_POLL_SECONDS if self.reports.is_pausing else POLL_SECONDS
                ready = select.select(watched, [], [], 0 if busy else patience)[0]
                called, last = door.fileno() in ready, self._closing.is_set()
                with self._noting_errors():  # The output first, as it was printed before the call.
                    busy = self._hear(read(), called, last)
                    self.workspace.tick()
                if last:
                    return
                self.reports.heed_others()
                if called:
                    self._answer(door.accept()[0])
                if ear.fileno() in ready:
                    ear.sendall(ear.recv(1))
                with self._noting_errors():
                    self._pause_if_saved(read)
                if self.reports.ending and self.ending_since is None:
                    self.ending_since = time.monotonic()
                    self.told |= self.told_to_pause_at is not None
                tick()

    def _pause_if_saved(self, read: Callable[[], bytes]) -> None:
        """End code that is to leave, and that no call of its own lets us tell so."""
        reports, saves, code = self.reports, self._saves, self.code
        if not saves or reports.ending:
            return
        if reports.interrupted_at is not None:
            waited = time.monotonic() - reports.interrupted_at
            is_overdue = waited > max(_LEAST_PATIENCE_SECONDS, 2 * saves.interval)
            if is_overdue or (not code and waited > GRACE_SECONDS and saves.fit_last_report()):
                reports.leave(has_saved=False)
                return
        is_due = reports.is_pausing or reports.interrupted_at is not None
        if not (code and is_due and self.told_to_pause_at is None and saves.fit_last_report()):
            return
        with code.frozen():
            self._hear(read(), called=False, last=False)
            if reports.ending or not saves.fit_last_report():
                return
            if code.files_being_written().isdisjoint(map(os.path.realpath, saves.saved())):
                code.send(signal.SIGTERM)
                self.told = True
                reports.leave(has_saved=True)

    def returned(self, metrics: Mapping[str, float | None]) -> None:
        """What a function returns is its last report."""
        self._report(metrics, last=True)

    def finish(self) -> None:
        """After the code has ended without an error of its own."""
        if means := self.reports.pending_mean_of_folds():
            self._report(means, last=True)
        self.reports.finish()

    def _hear(self, content: bytes, called: bool, last: bool) -> bool:
        if content:
            self.supervisor.alive()
        for printed in self.output.add(content, settle=called, last=last):
            if printed.step is not None:
                self.reports.saw_step(printed.step)
            if printed.metrics:
                self._report(printed.metrics, printed_at=printed.at)
        return bool(content)

    def _answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError):
            question = json.loads(connection.makefile("rb").readline())
            answer = self.facts if not question else {}
            if question:
                with self._noting_errors():
                    self._take(question)
            if "metrics" in question or "leaving" in question:
                self.told = bool(self.reports.ending)
                answer = {"stop": self.told, "pause": self.told_to_pause_at is not None}
            connection.sendall(json.dumps(answer, default=repr).encode() + b"\n")

    def _take(self, question: dict[str, Any]) -> None:
        if "leaving" in question:
            self._leave_after_round()
            return
        step = question["step"]
        if "phase" in question:
            self.reports.on_library_phase(question["phase"], step, question["weights"])
            return
        self.reports.library.advance(step, question["weights"])
        self._report(question["metrics"], step, automatic=question["automatic"])
        self.reports.heed_others()
        if self.reports.is_pausing:
            self._pause_at_report(question["automatic"] and not question["ends_fit"])

    def _pause_at_report(self, is_after_checkpoint: bool) -> None:
        """A library's callback reports after the checkpoint. Other code finishes its round."""
        told_at = self.told_to_pause_at
        has_no_loop = told_at is not None and self.validations > told_at
        if has_no_loop or (is_after_checkpoint and self.reports.library.phase == "training"):
            self.reports.leave(has_saved=True)
        elif told_at is None:
            self.pause_after_round()

    def pause_after_round(self) -> None:
        self.told_to_pause_at = self.validations
        if self._saves:
            self._saves.expect_save()

    def _leave_after_round(self) -> None:
        """The round may be that of a small loop around the report, before the save."""
        is_alone = self.supervisor.workers == 1  # Several ranks can only leave at the same place.
        has_moved_on = self.validations != self.told_to_pause_at
        is_too_early = is_alone and self._saves is not None and self._saves.is_save_outstanding()
        if has_moved_on or not is_too_early:
            self.reports.leave(has_saved=True)

    def _report(
        self,
        metrics: Mapping[str, float | str | None],
        step: int | None = None,
        *,
        automatic: bool = False,
        last: bool = False,
        printed_at: float | None = None,
    ) -> None:
        with contextlib.ExitStack() as stack:
            if metrics.keys() & {"", self.program.metric}:
                self.validations += 1
                if self._saves:
                    stack.enter_context(self._saves.reporting())
                if self._saves and self.code and printed_at:  # It would run on past a pause.
                    stack.enter_context(self.code.frozen())
                self.workspace.save_if_due()
            best = self.reports.add(metrics, step, automatic=automatic, last=last)
        if best is not None:
            self.workspace.validated(best, printed_at is None, printed_at or time.time())

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.reports.fail(error)
