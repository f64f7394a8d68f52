"""The log of a job or of a trial, as text."""

import re
import time
from collections.abc import Iterator

from orchestrator.errors import InputError, some
from orchestrator.report.text import progress, scores
from orchestrator.runs import layout
from orchestrator.runs.journal import Follower
from orchestrator.runs.lock import is_driven
from orchestrator.runs.state import ENDED, JobState
from orchestrator.storage import Folder

_DISK_POLL_SECONDS = 0.25
_STORE_POLL_SECONDS = 2.0  # An object store charges for each request.
_OF_A_FURTHER_RANK = re.compile(r"output-rank(\d+)\.log")
_OF_RAYS_CLEANER = "(PlacementGroupCleaner pid="
"""This actor of Ray Train warns every few seconds if Ray has no dashboard."""
_TERMINAL_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def log_files(run: Folder, state: JobState, trial: str | None = None) -> list[Folder]:
    """Return the files that a log is read from, in order. Some may not exist.

    A single run is its one trial, so the two have the same log.
    """
    if state.kind == "train":
        outputs = _output_files(run) if state.runs_program else []
        return [*outputs, run / layout.LOG]
    if trial is None:
        return [run / layout.LOG]
    return _output_files(layout.trial_folder(run, state.kind, trial))


def log_tail(run: Folder, state: JobState, trial: str | None, most_bytes: int) -> str:
    """Return a log as it is now, with at most `most_bytes` from the end of each part."""
    parts = []
    for file in log_files(run, state, trial):
        if file.exists():
            content = file.parent.read_end(file.name, most_bytes)
            if len(content) == most_bytes:
                content = content.split(b"\n", 1)[-1]  # The first line has lost its beginning.
            parts.append(_as_text(file, content))
    recorded = "".join(_journal_lines(state, trial))
    if len(recorded) > most_bytes:
        recorded = recorded[-most_bytes:].split("\n", 1)[-1]
    return "".join([*parts, recorded])


def read_log(run: Folder, trial: str | None, follow: bool) -> Iterator[str]:
    """Yield a whole log in pieces, with `follow` until the job or the trial has ended."""
    follower = Follower(run)
    offsets: dict[Folder, int] = {}
    lines_given: set[str] = set()
    while True:
        is_last = not (follow and is_driven(run))  # Asked first, so that no line is missed.
        state = follower.catch_up()
        if trial is not None:
            _require_trial(state, trial, may_come=not is_last)
            if state.kind == "sweep" and trial not in state.unfinished and trial in state.trials:
                is_last = True
        for file in log_files(run, state, trial):
            content = _read_from(file, offsets.get(file, 0))
            if not is_last:
                content = content[: content.rfind(b"\n") + 1]
            offsets[file] = offsets.get(file, 0) + len(content)
            yield _as_text(file, content)
        new_lines = [line for line in _journal_lines(state, trial) if line not in lines_given]
        lines_given.update(new_lines)
        yield "".join(new_lines)
        if is_last:
            return
        time.sleep(_DISK_POLL_SECONDS if run.local else _STORE_POLL_SECONDS)


def _require_trial(state: JobState, trial: str, may_come: bool) -> None:
    is_planned = trial.isdecimal() and int(trial) < state.planned
    if trial in state.trials or (may_come and is_planned):
        return
    begun = f"These have begun: {some(state.trials)}." if state.trials else "None has begun."
    raise InputError(f"--trial: there is no trial {trial}. {begun}")


def _output_files(folder: Folder) -> list[Folder]:
    further = [name for name in folder.names() if _OF_A_FURTHER_RANK.fullmatch(name)]
    return [folder / name for name in (layout.output_log(), *further)]


def _read_from(file: Folder, offset: int) -> bytes:
    try:
        if file.local:
            with file.local.open("rb") as opened:
                opened.seek(offset)
                return opened.read()
        has_grown = (file.info().size or 0) > offset
        return file.parent.read(file.name)[offset:] if has_grown else b""
    except FileNotFoundError:
        return b""


def _as_text(file: Folder, content: bytes) -> str:
    """Return the lines as a terminal would have been left with them, but without colours."""
    rank = _OF_A_FURTHER_RANK.fullmatch(file.name)
    prefix = f"[rank {rank[1]}] " if rank else ""
    lines = content.decode(errors="replace").removesuffix("\n").split("\n") if content else []
    final = (_TERMINAL_CONTROL.sub("", line.rstrip("\r").rpartition("\r")[2]) for line in lines)
    return "".join(f"{prefix}{line}\n" for line in final if not line.startswith(_OF_RAYS_CLEANER))


def _journal_lines(state: JobState, key: str | None) -> list[str]:
    """Describe the validations and the end of a sweep's trial. A script prints its own scores."""
    trial = state.trials.get(key or "")
    if state.kind == "train" or not trial:
        return []
    lines = []
    if not state.runs_program:
        for step, metrics in trial.validations(state.metric):
            lines.append(f"{progress(step, trial.total_steps)}  {scores(metrics, state.metric)}")
    if trial.status in ENDED:
        lines.append(f"Trial {trial.key} {trial.status} at step {trial.steps}.")
        if cause := trial.error or trial.reason:
            lines.append(cause)
    return [f"{_TERMINAL_CONTROL.sub('', line)}\n" for line in lines]
