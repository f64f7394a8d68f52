"""The record of a job: one JSON event a line, only ever added to."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.errors import InputError, RunError, StorageError, check_format
from orchestrator.redact import masked, without_secrets
from orchestrator.runs import segments
from orchestrator.runs.lock import is_driven
from orchestrator.runs.state import Event, JobState
from orchestrator.storage import Folder

FORMAT = 3
FOLDER = "journal"
_PROSE = ("text", "error", "reason")
_NEVER_SECRET = (
    *("metrics", "draw", "first_draws", "files"),
    *("check_digits", "code_digests", "python_arguments"),
)
"""Fields that may have a secret's key, but not its value."""


def holds_run(run: Folder) -> bool:
    return bool(segments.names(run / FOLDER))


def has_begun(run: Folder) -> bool:
    """Whether there is a job to resume. One that was killed in its first moments left none."""
    first = ("job", "notice", "damaged")
    return holds_run(run) and any(event.get("event") not in first for event in _all_events(run))


def read_events(run: Folder) -> Iterator[Event]:
    """Those since the job last started over, if it has."""
    events: list[Event] = []
    for event in _all_events(run):
        if event["event"] == "restarted":
            events.clear()
        events.append(event)
    yield from events


def _all_events(run: Folder) -> Iterator[Event]:
    if not holds_run(run):
        raise InputError(f"There is no run in {run}. Give a folder that train or sweep wrote.")
    for name, content in segments.read(run / FOLDER):
        lines = segments.whole_lines(content).splitlines()
        for number, line in enumerate(lines, 1):
            try:
                event = json.loads(line)
            except ValueError:
                raise RunError(f"{run / FOLDER / name}, line {number}, is damaged.") from None
            check_format({"format": FORMAT} | event, str(run), FORMAT)
            yield event
        if b"\0" in content:
            text = (
                f"{FOLDER}/{name} has zero bytes after line {len(lines)}, as after a power cut. "
                "The job goes on from that line."
            )
            yield {"event": "damaged", "text": text}


def read_state(run: Folder) -> JobState:
    state = JobState()
    for event in _all_events(run):
        try:
            state.apply(event)
        except KeyError:
            lost = "".join(f" {text.partition(',')[0]}." for text in state.damage)
            raise RunError(
                f"The journal in {run} lacks lines that later ones need.{lost}"
            ) from None
    if not state.settings:
        raise InputError(f"The run in {run} was ended before it began. Start it again.")
    return state


def current_state(run: Folder) -> JobState:
    """A job that its journal leaves running, but that no process drives, was killed."""
    state = read_state(run)
    if state.status == "running" and not is_driven(run):
        state = read_state(run)  # it may have ended just now
        if state.status == "running":
            state.abandon("interrupted")
    return state


class Journal:
    """Writes events and folds them into `state`. Other threads read that under `lock`.

    `confirm` raises if the folder is no longer this process's to write in.
    """

    def __init__(
        self, run: Folder, state: JobState, confirm: Callable[[], None] = lambda: None
    ) -> None:
        self.state = state
        self.lock = threading.RLock()
        self.listeners: list[Callable[[Event], None]] = []
        self._folder, self._confirm = run / FOLDER, confirm
        self._writer = (segments.DiskWriter if run.local else segments.ObjectWriter)(self._folder)
        self._unwritten = bytearray()

    def record(self, event: str, **fields: Any) -> None:
        entry = {"event": event, "time": round(time.time(), 3)}
        for name, value in fields.items():
            if name in _PROSE:
                entry[name] = value and without_secrets(value)
            else:
                entry[name] = value if name in _NEVER_SECRET else masked(value)
        with self.lock:
            self._unwritten += f"{json.dumps(entry)}\n".encode()
            self.state.apply(entry)
            for listener in self.listeners:
                listener(entry)

    def notice(self, text: str) -> None:
        """Tell the user, once for the whole job."""
        if without_secrets(text) not in self.state.notices:
            self.record("notice", text=text)

    def sync(self) -> None:
        """Make all that was recorded outlive this process. What fails is tried again later."""

        def attempt() -> None:
            self._confirm()  # Each time: the job may have been taken over during an outage.
            while self._unwritten:
                del self._unwritten[: self._writer.write(bytes(self._unwritten))]

        with self.lock:
            try:
                self._folder.patiently(attempt)
            except OSError as error:
                raise StorageError.of(
                    error, f"Cannot write the journal in {self._folder}"
                ) from None

    def close(self) -> None:
        with contextlib.closing(self._writer):
            self.sync()
