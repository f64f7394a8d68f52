"""The record of a job: one JSON event a line, only ever added to."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from orchestrator.errors import InputError, RunError, check_format
from orchestrator.redact import redact
from orchestrator.runs.lock import is_driven
from orchestrator.runs.state import Event, JobState
from orchestrator.storage import Folder

FORMAT = 1
FOLDER = "journal"


def holds_run(run: Folder) -> bool:
    return bool(_segments(run))


def _segments(run: Folder) -> list[str]:
    return [name for name in (run / FOLDER).names() if name.endswith(".jsonl")]


def read_events(run: Folder) -> Iterator[Event]:
    if not holds_run(run):
        raise InputError(f"There is no run in {run}. Give a folder that train or sweep wrote.")
    for name in _segments(run):
        # What follows the last newline is nothing, or a line that a kill cut short.
        lines = (run / FOLDER).read(name).split(b"\n")[:-1]
        for number, line in enumerate(lines, 1):
            try:
                event = json.loads(line)
            except ValueError:
                raise RunError(f"{run / FOLDER / name}, line {number}, is damaged.") from None
            check_format({"format": FORMAT} | event, str(run), FORMAT)
            yield event


def read_state(run: Folder) -> JobState:
    state = JobState()
    for event in read_events(run):
        state.apply(event)
    if not state.settings:
        raise InputError(f"The run in {run} was ended before it began. Delete it and start again.")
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

    On a disk each process adds to a segment of its own. An object store cannot append, so
    there each `sync` writes a new segment.
    """

    def __init__(self, run: Folder, state: JobState) -> None:
        self.state = state
        self.lock = threading.RLock()
        self.listeners: list[Callable[[Event], None]] = []
        self._folder = run / FOLDER
        self._segment = max((int(name.split(".")[0]) for name in _segments(run)), default=0)
        self._unwritten: list[str] = []
        self._file: IO[bytes] | None = None
        self._broken = False

    def record(self, event: str, **fields: Any) -> None:
        entry = {"event": event, "time": round(time.time(), 3), **fields}
        with self.lock:
            self._unwritten.append(redact(json.dumps(entry)))
            self.state.apply(entry)
            for listener in self.listeners:
                listener(entry)

    def notice(self, text: str) -> None:
        """Tell the user, once for the whole job."""
        if text not in self.state.notices:
            self.record("notice", text=text)

    def sync(self) -> None:
        """Make all that was recorded outlive this process."""
        with self.lock:
            if not self._unwritten or self._broken:
                return
            try:
                self._write("".join(f"{line}\n" for line in self._unwritten).encode())
            except OSError as error:
                # Later events would make no sense without these, so the record ends here.
                self._broken = True
                raise RunError(f"Cannot write the journal in {self._folder}: {error}") from None
            self._unwritten.clear()

    def close(self) -> None:
        try:
            self.sync()
        finally:
            if self._file:
                self._file.close()

    def _write(self, content: bytes) -> None:
        if not self._file:
            self._segment += 1
            name = f"{self._segment:08d}.jsonl"
            if not self._folder.local:
                self._folder.write(name, content)
                return
            self._folder.local.mkdir(parents=True, exist_ok=True)
            self._file = (self._folder.local / name).open("xb", buffering=0)
        while content:
            content = content[self._file.write(content) :]
