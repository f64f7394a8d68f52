"""Finding the runs under a folder, and how each stands, without reading every journal whole."""

import contextlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator.errors import OrchestratorError, RunError
from orchestrator.redact import redact
from orchestrator.runs import journal, layout, result, segments
from orchestrator.runs.history import listed_trials
from orchestrator.runs.state import Event, JobState
from orchestrator.storage import Folder

DEPTH = 4
"""The levels of folders that are searched."""
_END_BYTES = 64 << 10
_THREADS = 16
"""This many threads read runs in an object store, where each request is a wait."""
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


@dataclass(frozen=True)
class Entry:
    run: Folder
    status: str
    """The job's status, or `damaged`."""
    metric: str | None = None
    score: float | None = None
    error: str | None = None
    """Why a damaged folder cannot be read."""
    owner: str | None = None
    trials: int | None = None
    seconds: float | None = None
    updated: float | None = None
    """When the job last recorded anything."""
    reason: str | None = None
    """Why the job is `waiting`."""

    def to_dict(self) -> dict[str, Any]:
        known = {"status": self.status, "metric": self.metric, "score": self.score}
        error = {"error": redact(self.error)} if self.error else {}
        reason = {"reason": self.reason} if self.reason else {}
        return {"folder": redact(str(self.run)), **known, **reason, **error}


def stored_entry(run: Folder) -> Entry | None:
    """Describe a run by its `result.json`, unless its journal does not end with that outcome."""
    try:
        document = run.read_versioned(layout.RESULT, result.FORMAT)
        last = _last_event(run)
        if last["event"] != "closed" or last["status"] != document["status"]:
            return None
        metric, best = document["metric"], document["best"]
        return Entry(
            run,
            document["status"],
            metric,
            score=_number(best["metrics"].get(metric)) if best else None,
            owner=document.get("owner"),
            trials=len(document["trials"]),
            seconds=_number(document.get("seconds")),
            updated=_number(last["time"]),
        )
    except (OSError, *_MALFORMED):
        return None


def entry_of_state(run: Folder, state: JobState) -> Entry:
    scores = result.all_metrics(state, state.best) if state.best else {}
    return Entry(
        run,
        state.status,
        state.metric,
        score=scores.get(state.metric),
        owner=state.owner,
        trials=len(listed_trials(state)),
        seconds=state.seconds,
        updated=state.updated,
        reason=state.reason,
    )


def read_entry(run: Folder) -> Entry:
    return stored_entry(run) or entry_of_state(run, journal.current_state(run))


@contextlib.contextmanager
def reading_run() -> Iterator[None]:
    """Turn every way in which a run folder can be unreadable into an `OrchestratorError`."""
    try:
        yield
    except OrchestratorError:
        raise
    except OSError as error:
        raise RunError(str(error)) from None
    except _MALFORMED as error:
        raise RunError(f"Its journal is not this package's: {error!r}") from None


def list_runs(
    root: Folder,
    describe: Callable[[Folder], Entry] = read_entry,
    may_enter: Callable[[Folder], bool] = lambda folder: True,
) -> list[Entry]:
    """List them by folder. Hidden folders are passed over, and so is what lies inside a run."""
    found: list[Entry] = []
    level, seen = [root], {root}
    visit = partial(_visit, describe=describe)
    with ThreadPoolExecutor(_THREADS) as threads:
        for _ in range(DEPTH + 1):
            below: list[Folder] = []
            for visited in map(visit, level) if root.local else threads.map(visit, level):
                if isinstance(visited, Entry):
                    found.append(visited)
                else:
                    below += visited
            # A link such as runs/latest leads to a folder that may be known already.
            resolved = dict.fromkeys(Folder.at(str(folder)) for folder in below)
            level = [folder for folder in resolved if folder not in seen and may_enter(folder)]
            seen.update(level)
    return sorted(found, key=lambda entry: str(entry.run))


def _visit(folder: Folder, describe: Callable[[Folder], Entry]) -> Entry | list[Folder]:
    """Return the run that a folder holds, or else the folders in it."""
    try:
        with reading_run():
            # On a disk it is quicker to ask for the journal than to look at every entry.
            inside = None if folder.local else folder.folders()
            if (inside is None or journal.FOLDER in inside) and journal.holds_run(folder):
                return describe(folder)
            if folder.exists(layout.LOG) and folder.exists(layout.RESULT):
                raise RunError(f"Its {journal.FOLDER}/ is missing or empty.")
            names = folder.folders() if inside is None else inside
            return [folder / name for name in names if not name.startswith(".")]
    except OrchestratorError as error:
        return Entry(folder, "damaged", error=str(error))


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _last_event(run: Folder) -> Event:
    folder = run / journal.FOLDER
    end = folder.read_end(segments.names(folder)[-1], _END_BYTES)
    lines = end.splitlines()
    if len(end) == _END_BYTES:
        del lines[0]  # It may be cut.
    events: list[Event] = json.loads(b"[%s]" % b",".join(lines))
    # MLflow's record is completed after the job has been closed.
    return [event for event in events if event["event"] != "mlflow"][-1]
