"""The dashboard's pages. The tables and charts in them are the report's."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from orchestrator.config import yaml_io
from orchestrator.dashboard.boundary import Log, log_of
from orchestrator.dashboard.catalog import Catalog, NotFound
from orchestrator.dashboard.live_run import LiveRun
from orchestrator.dashboard.paging import Order, page_of
from orchestrator.dashboard.timeline import timeline
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.report import ablation, curves, failures
from orchestrator.report.comparison import Comparison, overlaid_curves, settings_of
from orchestrator.report.job import JobView
from orchestrator.report.text import tally
from orchestrator.runs.display import held_out
from orchestrator.runs.leaderboard import Cell, Row, leaderboard
from orchestrator.runs.listing import Entry, entry_of_state
from orchestrator.runs.result import all_metrics
from orchestrator.runs.state import ENDED, LIVE, JobState
from orchestrator.runs.trial_state import TrialState

_RUNS_PER_PAGE = 200
_TRIALS_PER_PAGE = 100
_MOST_CURVES = 400
_STORE_THREADS = 16
_MOST_COMPARED = 24
"""The comparison's charts have this many styles of line."""


@dataclass(frozen=True)
class Query:
    """The parameters of an address."""

    values: Mapping[str, Sequence[str]]

    def all(self, name: str) -> Sequence[str]:
        return self.values.get(name, ())

    def get(self, name: str, default: str = "") -> str:
        return next(iter(self.all(name)), default)

    def order(self, default: str) -> Order:
        """Read `sort=column`, `sort=-column` and `page=2`."""
        sort = self.get("sort", default)
        try:
            page = int(self.get("page", "1"))
        except ValueError:
            page = 1
        return Order(sort.removeprefix("-"), sort.startswith("-"), page)


@dataclass(frozen=True)
class View:
    """A page before it is drawn. One whose version the browser has is not drawn again."""

    template: str
    contents: Callable[[], dict[str, Any]]
    version: object = field(default_factory=time.time)


class QueuedJob(NamedTuple):
    name: str
    status: str
    reason: str | None
    owner: str | None
    priority: int
    slots: int
    began: float
    progress: str
    share: float


def overview(catalog: Catalog, query: Query, locks: contextlib.ExitStack) -> View:
    entries = dict(catalog.entries())
    live = [name for name, entry in entries.items() if entry.status in LIVE]
    queue = []

    def refresh(name: str) -> None:
        """Refresh a live run's entry, as a scan may be old. The next scan reports any error."""
        with contextlib.suppress(OrchestratorError), catalog.run(name).current() as run:
            entries[name] = entry_of_state(run.folder, run.state)
            if run.state.is_live:
                queue.append(_queued(run))

    with ThreadPoolExecutor(1 if catalog.root.local else _STORE_THREADS) as threads:
        list(threads.map(refresh, live))
    queue.sort(key=lambda job: (job.status == "waiting", -job.priority, job.began, job.name))

    words = query.get("find").casefold().split()
    found = [pair for pair in entries.items() if _matches(*pair, words)]
    order = query.order("-updated")
    page = page_of(found, partial(_run_cell, order.column), order, _RUNS_PER_PAGE)
    return View("overview.html", lambda: {"queue": queue, "page": page, "total": len(entries)})


def run_page(catalog: Catalog, query: Query, locks: contextlib.ExitStack) -> View:
    """Show a sweep, or the one trial of a single run."""
    run = locks.enter_context(catalog.run(query.get("run")).current())
    log = log_of(catalog.root, run.view())
    if run.state.kind == "sweep":
        return View("sweep.html", lambda: _sweep(run, query, log), (run.version, log))
    trial = run.state.trials.get("0")
    return View("single.html", lambda: _job(run, log) | _trial(run, trial, log), (run.version, log))


def trial_page(catalog: Catalog, query: Query, locks: contextlib.ExitStack) -> View:
    run = locks.enter_context(catalog.run(query.get("run")).current())
    trial = trial_of(run, query.get("trial"))
    if run.state.kind != "sweep":
        return run_page(catalog, query, locks)
    log = log_of(catalog.root, run.view(), trial.key)
    return View("trial.html", lambda: _trial(run, trial, log), (run.version, log))


def comparison_page(catalog: Catalog, query: Query, locks: contextlib.ExitStack) -> View:
    names = list(dict.fromkeys(query.all("run")))
    if not 2 <= len(names) <= _MOST_COMPARED:
        raise InputError(f"Choose from 2 to {_MOST_COMPARED} runs to compare.")
    runs = {}
    for name in sorted(names):  # Locks that are always taken in one order cannot deadlock.
        runs[name] = locks.enter_context(catalog.run(name).current())

    def contents() -> dict[str, Any]:
        comparison = Comparison([runs[name].view() for name in names])
        return {"comparison": comparison, "charts": overlaid_curves(comparison), "names": names}

    return View("compare.html", contents, [run.version for run in runs.values()])


def trial_of(run: LiveRun, key: str) -> TrialState:
    if key not in run.state.trials:
        raise NotFound(f"There is no trial {key} in {run.name}.")
    return run.state.trials[key]


def _queued(run: LiveRun) -> QueuedJob:
    state = run.state
    return QueuedJob(
        name=run.name,
        status=state.status,
        reason=state.reason,
        owner=state.owner,
        priority=state.priority,
        slots=max(state.slots, len(_running(state))),  # Older journals do not count slots.
        began=state.began,
        progress=tally(state),
        share=_share_done(state),
    )


def _matches(name: str, entry: Entry, words: Sequence[str]) -> bool:
    text = f"{name} {entry.status} {entry.owner or ''} {entry.metric or ''}".casefold()
    return all(word in text for word in words)


def _run_cell(column: str, row: tuple[str, Entry]) -> Cell:
    name, entry = row
    texts = {"run": name, "status": entry.status, "metric": entry.metric, "owner": entry.owner}
    if column in texts:
        return Cell(texts[column] or "")
    numbers = {"score": entry.score, "trials": entry.trials, "seconds": entry.seconds}
    if column in numbers:
        return Cell("", numbers[column])
    # Active runs would change places with each event.
    return Cell("", float("inf") if entry.status in LIVE else entry.updated)


def _job(run: LiveRun, log: Log) -> dict[str, Any]:
    job = run.view()
    return {
        "run": run,
        "job": job,
        "log": log,
        "state": run.state,
        "tally": tally(run.state),
        "share": _share_done(run.state),
        "timeline": timeline(job, run.slots, run.seconds),
    }


def _sweep(run: LiveRun, query: Query, log: Log) -> dict[str, Any]:
    contents = _job(run, log)
    job, state = contents["job"], run.state
    board, order = leaderboard(state), query.order("rank")
    cell_of = partial(_trial_cell, order.column)
    groups = ablation.overview(state)
    drawn = _trials_to_draw(job)
    return contents | {
        "ablation": groups,
        "bands": curves.bands(job, groups),
        "scores": held_out(job.scores, state.metric),
        "running": _running(state),
        "curves": curves.sweep_curves(job, drawn),
        "drawn": len(drawn),
        "board": board,
        "page": page_of(board.rows, cell_of, order, _TRIALS_PER_PAGE),
        "troubles": failures.troubles(job),
        "settings": yaml_io.dump(state.settings),
    }


def _trials_to_draw(job: JobView) -> list[TrialState]:
    """Thousands of curves would hide each other, and slow down every update of the page."""
    if len(job.order) <= _MOST_CURVES:
        return job.layered
    half = _MOST_CURVES // 2
    chosen = [*job.order[:half], *job.state.searched[-half:], *_running(job.state)]
    numbers = {trial.number for trial in chosen}
    return [t for t in job.layered if t.number in numbers or job.style(t) == "winner"]


def _trial_cell(column: str, row: Row) -> Cell:
    kind, _, name = column.partition(":")
    match kind:
        case "metric":
            return row.metric(name)
        case "param":
            return row.param(name)
        case "trial":
            return Cell("", row.trial.number)
        case "status":
            return Cell(row.trial.shown_status)
        case "steps":
            return Cell("", row.trial.steps)
        case "seconds":
            return Cell("", row.trial.seconds)
    return Cell("", row.rank)


def _trial(run: LiveRun, trial: TrialState | None, log: Log) -> dict[str, Any]:
    job, state = run.view(), run.state
    metrics = all_metrics(state, trial) if trial else {}
    try:
        settings = settings_of(job, trial)
    except InputError:  # The trial has failed for settings that do not go together.
        settings = state.settings
    return {
        "run": run,
        "job": job,
        "log": log,
        "state": state,
        "trial": trial,
        "metrics": metrics,
        "scores": held_out(metrics, state.metric),
        "charts": curves.all_curves(job, trial) if trial else [],
        "settings": yaml_io.dump(settings),
    }


def _running(state: JobState) -> list[TrialState]:
    return [trial for trial in state.unfinished.values() if trial.status == "running"]


def _share_done(state: JobState) -> float:
    done = 0.0
    for trial in state.searched:
        if trial.status in ENDED:
            done += 1
        elif trial.total_steps:
            done += trial.steps / trial.total_steps
    return min(1.0, done / max(state.planned, 1))
