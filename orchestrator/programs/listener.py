"""The thread that hears the running code: its output, and its calls of `trial.report`."""

import contextlib
import json
import select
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
from orchestrator.programs.reports import Reports
from orchestrator.programs.workspace import Workspace

POLL_SECONDS = 0.02
GRACE_SECONDS = 5.0
"""For code that is to end, before the next and harder way to end it."""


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
    _closing: threading.Event = field(default_factory=threading.Event)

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
            thread = threading.Thread(target=self._run, args=(door, read, tick, pipe), daemon=True)
            thread.start()
            try:
                yield {trial._ADDRESS: f"{own}/trial", trial._WORKERS: str(self.supervisor.workers)}
            finally:
                self._closing.set()
                with socket.socket(socket.AF_UNIX) as knock:
                    knock.connect(f"{own}/trial")
                thread.join()

    def _run(
        self,
        door: socket.socket,
        read: Callable[[], bytes],
        tick: Callable[[], None],
        pipe: int | None,
    ) -> None:
        watched = [door.fileno()]
        if pipe is not None and self.program.patterns:
            watched.append(pipe)
        last, busy = False, False
        while not last:
            called = door.fileno() in select.select(watched, [], [], 0 if busy else POLL_SECONDS)[0]
            last = self._closing.is_set()
            with self._noting_errors():  # The output first, since it was printed before the call.
                busy = self._hear(read(), called, last)
                self.workspace.tick()
            if not last:
                self.reports.heed_others()
                if called:
                    self._answer(door.accept()[0])
                if self.reports.ending and self.ending_since is None:
                    self.ending_since = time.monotonic()
                tick()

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
            if "metrics" in question:
                self.told = bool(self.reports.ending)
                answer = {"stop": self.told}
            connection.sendall(json.dumps(answer, default=repr).encode() + b"\n")

    def _take(self, question: dict[str, Any]) -> None:
        step = question["step"]
        if "phase" in question:
            self.reports.on_library_phase(question["phase"], step, question["weights"])
            return
        self.reports.library.advance(step, question["weights"])
        self._report(question["metrics"], step, automatic=question["automatic"])
        self.reports.heed_others()

    def _report(
        self,
        metrics: Mapping[str, float | str | None],
        step: int | None = None,
        *,
        automatic: bool = False,
        last: bool = False,
        printed_at: float | None = None,
    ) -> None:
        if metrics.keys() & {"", self.program.metric}:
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
