"""The thread that reads the running code's output, and answers its calls of `trial.report`."""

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
"""Code that is to end gets this long before the next and harder way to end it."""
_PAUSING_POLL_SECONDS = 0.003
_LEAST_PATIENCE_SECONDS = 30.0
"""Interrupted `resumable` code gets at least this long to reach a point where it loses nothing."""


@dataclass
class Listener:
    program: Program
    supervisor: Supervisor
    workspace: Workspace
    reports: Reports
    output: Output
    stop_sent: bool = False
    """Whether the code has been told to stop."""
    ending_since: float | None = None
    """When it became clear that the trial is to end."""
    code: RunningCode | None = None
    """The code's process group, or None for a function that runs in this process."""
    validations: int = 0
    pause_sent_at: int | None = None
    """The value of `validations` when the code was told to leave at the end of its round."""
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
        """Run the thread, and yield the variables through which the code finds it.

        `read` returns the output so far, and does not wait. If the output comes through a `pipe`,
        a score is read at once, before the next save if possible.
        """
        # Not below TMPDIR, as a socket's path must be short.
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as socket_folder,
            socket.socket(socket.AF_UNIX) as server,
        ):
            server.bind(f"{socket_folder}/trial")
            server.listen()
            self._catch_up_client, catch_up_server = socket.socketpair()
            thread = threading.Thread(
                target=self._run, args=(server, catch_up_server, read, tick, pipe), daemon=True
            )
            thread.start()
            try:
                yield {
                    trial._ADDRESS: f"{socket_folder}/trial",
                    trial._WORKERS: str(self.supervisor.workers),
                }
            finally:
                self._closing.set()
                with socket.socket(socket.AF_UNIX) as wake_up:
                    wake_up.connect(f"{socket_folder}/trial")
                thread.join()
                self._catch_up_client.close()

    def catch_up(self) -> None:
        """Wait, in a function's thread, until all that it has printed has had its verdict."""
        with contextlib.suppress(OSError):
            self._catch_up_client.sendall(b"?")
            self._catch_up_client.recv(1)

    def _run(
        self,
        server: socket.socket,
        catch_up_server: socket.socket,
        read: Callable[[], bytes],
        tick: Callable[[], None],
        pipe: int | None,
    ) -> None:
        watched = [server.fileno(), catch_up_server.fileno()]
        if pipe is not None and self.program.patterns:
            watched.append(pipe)
        last, busy = False, False
        with catch_up_server:
            while not last:
                timeout = _PAUSING_POLL_SECONDS if self.reports.is_pausing else POLL_SECONDS
                ready, _, _ = select.select(watched, [], [], 0 if busy else timeout)
                called = server.fileno() in ready
                last = self._closing.is_set()
                with (
                    self._recording_errors()
                ):  # The output first, as it was printed before the call.
                    busy = self._on_output(read(), called, last)
                    self.workspace.tick()
                if last:
                    return
                self.reports.check_interrupts()
                if called:
                    self._answer(server.accept()[0])
                if catch_up_server.fileno() in ready:
                    catch_up_server.sendall(catch_up_server.recv(1))
                with self._recording_errors():
                    self._pause_if_saved(read)
                if self.reports.ending and self.ending_since is None:
                    self.ending_since = time.monotonic()
                    if self.pause_sent_at is not None:
                        self.stop_sent = True
                tick()

    def _pause_if_saved(self, read: Callable[[], bytes]) -> None:
        """End code that is due to pause and makes no calls, once its files fit its last report."""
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
        leaves_by_itself = self.pause_sent_at is not None
        if not code or not is_due or leaves_by_itself or not saves.fit_last_report():
            return
        with code.frozen():
            self._on_output(read(), called=False, last=False)
            if reports.ending or not saves.fit_last_report():
                return
            if code.files_being_written().isdisjoint(map(os.path.realpath, saves.saved())):
                code.send(signal.SIGTERM)
                self.stop_sent = True
                reports.leave(has_saved=True)

    def returned(self, metrics: Mapping[str, float | None]) -> None:
        """Take what a function has returned as its last report."""
        self._report(metrics, last=True)

    def finish(self) -> None:
        """Complete the reports of code that has ended without an error of its own."""
        if means := self.reports.pending_mean_of_folds():
            self._report(means, last=True)
        self.reports.finish()

    def _on_output(self, content: bytes, called: bool, last: bool) -> bool:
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
            request = json.loads(connection.makefile("rb").readline())
            answer: dict[str, Any] = {}
            if not request:
                answer = self.facts
            else:
                with self._recording_errors():
                    self._on_request(request)
            if "metrics" in request or "leaving" in request:
                self.stop_sent = bool(self.reports.ending)
                answer = {"stop": self.stop_sent, "pause": self.pause_sent_at is not None}
            connection.sendall(json.dumps(answer, default=repr).encode() + b"\n")

    def _on_request(self, request: dict[str, Any]) -> None:
        if "leaving" in request:
            self._leave_after_round()
            return
        step = request["step"]
        if "phase" in request:
            self.reports.on_library_phase(request["phase"], step, request["weights"])
            return
        self.reports.library.advance(step, request["weights"])
        self._report(request["metrics"], step, automatic=request["automatic"])
        self.reports.check_interrupts()
        if self.reports.is_pausing:
            self._pause_at_report(request["automatic"] and not request["ends_fit"])

    def _pause_at_report(self, is_after_checkpoint: bool) -> None:
        """Pause now if a library has just saved, or else once the code has finished its round."""
        sent_at = self.pause_sent_at
        has_no_loop = sent_at is not None and self.validations > sent_at
        if has_no_loop or (is_after_checkpoint and self.reports.library.phase == "training"):
            self.reports.leave(has_saved=True)
        elif sent_at is None:
            self.pause_after_round()

    def pause_after_round(self) -> None:
        self.pause_sent_at = self.validations
        if self._saves:
            self._saves.expect_save()

    def _leave_after_round(self) -> None:
        """Pause, unless the round that ended was an inner loop and the save is yet to come."""
        is_alone = self.supervisor.workers == 1  # Several ranks can only leave at the same place.
        has_moved_on = self.validations != self.pause_sent_at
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
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.reports.fail(error)
