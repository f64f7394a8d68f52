"""The record of a job: one JSON event a line, only ever added to."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator

from orchestrator.errors import InputError, RunError, StorageError, check_format
from orchestrator.runs import segments
from orchestrator.runs.lock import is_driven
from orchestrator.runs.migrate import Upgrader
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.state import Event, JobState
from orchestrator.storage import Folder

FORMAT = 3
FOLDER = "journal"


def holds_run(run: Folder) -> bool:
    return bool(segments.names(run / FOLDER))


def has_begun(run: Folder) -> bool:
    """Whether there is a job to resume. One that was killed in its first moments left none."""
    first = ("job", "notice", "damaged")
    events = Cursor(run).new_events()
    return holds_run(run) and any(event.get("event") not in first for event in events)


class Cursor:
    """A place in a journal, from which a reader goes on. It pays for the new events alone."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self._positions: dict[str, segments.Position] = {}
        self._damaged: set[str] = set()
        self._upgrader = Upgrader()

    def new_events(self) -> Iterator[Event]:
        """Yield the events that no earlier call has. A half-written line comes in a later call."""
        found = segments.read(self._run / FOLDER, self._positions)
        if not found:
            raise InputError(
                f"There is no run in {self._run}. Give a folder that train or sweep wrote."
            )
        self._positions = {name: position for name, position, _ in found}
        for name, position, content in found:
            for line in segments.whole_lines(content).splitlines(keepends=True):
                event = self._parse(line, name, position.lines + 1)
                position.offset += len(line)
                position.lines += 1
                yield from self._upgrader.upgrade(event)
            if b"\0" in content and name not in self._damaged:
                self._damaged.add(name)
                text = (
                    f"{FOLDER}/{name} has zero bytes after line {position.lines}, as after a power "
                    "cut. The job goes on from that line."
                )
                yield {"event": "damaged", "text": text}

    def _parse(self, line: bytes, name: str, number: int) -> Event:
        try:
            event: Event = json.loads(line)
        except ValueError:
            raise RunError(f"{self._run / FOLDER / name}, line {number}, is damaged.") from None
        check_format({"format": FORMAT} | event, str(self._run), FORMAT)
        return event


class Follower:
    """A state of its own, for a reader that keeps up with a job."""

    def __init__(self, run: Folder) -> None:
        self.state = JobState()
        self._run, self._cursor = run, Cursor(run)

    def new_events(self) -> Iterator[Event]:
        """Apply each new event to `state`, and then yield it."""
        for event in self._cursor.new_events():
            try:
                self.state.apply(event)
            except KeyError:
                lost = "".join(f" {text.partition(',')[0]}." for text in self.state.damage)
                raise RunError(
                    f"The journal in {self._run} lacks lines that later ones need.{lost}"
                ) from None
            yield event

    def catch_up(self) -> JobState:
        for _ in self.new_events():
            pass
        if not self.state.settings:
            raise InputError(f"The run in {self._run} was ended before it began. Start it again.")
        return self.state


def read_events(run: Folder) -> Iterator[Event]:
    """Yield the job's events, from where it last started over if it has."""
    events: list[Event] = []
    for event in Cursor(run).new_events():
        if event["event"] == "restarted":
            events.clear()
        events.append(event)
    yield from events


def read_state(run: Folder) -> JobState:
    return Follower(run).catch_up()


def current_state(run: Folder) -> JobState:
    """Read the state. A job that is live in its journal but has no process is interrupted."""
    follower = Follower(run)
    state = follower.catch_up()
    if state.is_live and not is_driven(run):
        follower.catch_up()  # it may have ended just now
        if state.is_live:
            state.abandon("interrupted")
    return state


class Journal(Recorder):
    """Writes events and folds them into `state`. Other threads and processes read the files.

    `confirm` raises if the folder is no longer this process's to write in.
    """

    def __init__(
        self, run: Folder, state: JobState, confirm: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(state, lambda: time.time(), self.append)
        self.listeners: list[Callable[[Event], None]] = []
        self._folder, self._confirm = run / FOLDER, confirm
        writer_class = segments.DiskWriter if run.local else segments.ObjectWriter
        self._writer = writer_class(self._folder)
        self._unwritten = bytearray()

    def append(self, entry: Event) -> None:
        """Queue an event that the state has already, and pass it to the listeners."""
        self._unwritten += f"{json.dumps(entry)}\n".encode()
        for listener in self.listeners:
            listener(entry)

    def sync(self) -> None:
        """Make all that was recorded outlive this process. What fails is tried again later."""

        def attempt() -> None:
            self._confirm()  # Each time: the job may have been taken over during an outage.
            while self._unwritten:
                del self._unwritten[: self._writer.write(bytes(self._unwritten))]

        try:
            self._folder.patiently(attempt)
        except OSError as error:
            raise StorageError.of(error, f"Cannot write the journal in {self._folder}") from None

    def close(self) -> None:
        with contextlib.closing(self._writer):
            self.sync()
