"""A job as it runs: a live leaderboard on a terminal, plain lines anywhere else."""

import math
import time
from collections.abc import Iterator
from typing import Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from orchestrator.failure import without_command
from orchestrator.report.summary import console_leaderboard, summary
from orchestrator.report.text import PIPE_WIDTH, clock, pairs, plain, progress, scores, tally
from orchestrator.runs.journal import Follower, current_state
from orchestrator.runs.lock import is_driven
from orchestrator.runs.result import all_metrics
from orchestrator.runs.state import Event, JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder

_REFRESH_SECONDS = 0.25
_LINE_SECONDS = 15
_LIVE_ROWS = 8
_RECENT_POINTS = 100
_WATCH_POLL_SECONDS = 1.0
_WATCH_PRINT_SECONDS = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, such as `head`, is no reason to end a job."""
        self.quiet = True


def open_console(stream: TextIO, *, quiet: bool = False) -> Console:
    """Open a console that never folds lines, so that a path or a command can be copied whole."""
    width = None if stream.isatty() else PIPE_WIDTH
    return _Console(file=stream, quiet=quiet, width=width, soft_wrap=True, force_jupyter=False)


class Progress:
    """A listener to the journal. `tick` is for the driver's thread to call, often."""

    def __init__(self, state: JobState, out: Console, err: Console, live: bool = True) -> None:
        self._state, self._out, self._err = state, out, err
        self._live: Live | None = None
        if live and out.is_terminal and not out.is_dumb_terminal:
            self._live = Live(
                console=out,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
        self._errors: dict[str, str] = {}
        self._shown_at = time.monotonic()
        self._pace_start: tuple[float, float] | None = None
        """The time, and the fraction done, when this process saw its first trial start."""

    def say(self, text: str, style: str = "") -> None:
        self._out.print(plain(text, style))

    def show(self, content: RenderableType) -> None:
        self._out.print("", content)

    def on_event(self, event: Event) -> None:
        kind, trial = event["event"], self._state.trials.get(event.get("trial") or "")
        if kind == "notice":
            self.say(event["text"])
        elif kind == "waiting":
            self._pace_start = None  # The wait says nothing of the job's pace.
        elif kind == "started":
            self._pace_start = self._pace_start or (time.monotonic(), self._fraction())
        elif kind == "paused" and trial and trial.reason:
            self.say(f"Trial {trial.key} is paused: {trial.reason}", "yellow")
        elif kind == "failed" and trial:
            self._report_failure(trial)
        elif kind == "ended" and trial and trial.ended:  # Or else it has been taken up again.
            self._report_end(trial)
        elif kind == "validated" and self._state.kind == "train" and not self._live:
            # Events arrive in batches, so the trial may be past this one's step already.
            step = progress(event["step"], trial.total_steps if trial else None)
            self._line(f"{step}  {scores(event['metrics'], self._state.metric)}")

    def tick(self) -> None:
        waited = time.monotonic() - self._shown_at
        if self._live and waited > _REFRESH_SECONDS:
            self._live.start()
            self._live.update(self._board(), refresh=True)
            self._shown_at = time.monotonic()
        elif not self._live and waited > _LINE_SECONDS and self._pace_start:
            self._line(tally(self._state))

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _line(self, text: str) -> None:
        left = self._time_left()
        self.say(f"{text}  ({left})" if left else text)
        self._shown_at = time.monotonic()

    def _report_end(self, trial: TrialState) -> None:
        if self._state.kind == "sweep" and not self._live:
            score = scores(all_metrics(self._state, trial), self._state.metric)
            variant = f" ({trial.variant})" if trial.variant else ""
            what = f"Trial {trial.key}{variant} {trial.status} at step {trial.steps}"
            self._line(f"{what}  {score}  {pairs(trial.params)}")
        elif self._state.kind == "train" and trial.reason and trial.status == "completed":
            self.say(trial.reason)

    def _report_failure(self, trial: TrialState) -> None:
        error = trial.error or ""
        if self._state.kind == "train" and trial.cause != "code":
            return  # it becomes the job's own error
        first = self._errors.setdefault(without_command(error), trial.key)
        if first != trial.key:
            self.say(f"Trial {trial.key} failed in the same way as trial {first}.", "red")
            return
        self.close()  # the live display must not be drawn over another stream's lines
        params = f" ({pairs(trial.params)})" if trial.params else ""
        self._err.print(plain(f"Trial {trial.key}{params} failed:\n{error}", "red"))

    def _board(self) -> RenderableType:
        state, bar = self._state, Table.grid(padding=(0, 2))
        left = self._time_left() if self._pace_start else "starting the workers"
        if state.is_queued:
            left = "waiting"
        bar.add_row(ProgressBar(1, self._fraction(), width=20), plain(tally(state)), left)
        if state.kind == "sweep":
            if not state.trials:
                return Group("", bar)
            return Group("", console_leaderboard(state, _LIVE_ROWS), "", bar)
        latest = {
            p.metric: p.value for t in state.trials.values() for p in t.points[-_RECENT_POINTS:]
        }
        loss = {"train/loss": latest["train/loss"]} if "train/loss" in latest else {}
        return Group("", plain(scores(loss | latest, "train/loss")), bar)

    def _fraction(self) -> float:
        """Return how much of the job is done. Trials that ASHA has paused count as done."""
        state = self._state
        has_asha = state.kind == "sweep" and self._sweep().get("asha") is not False
        missing = 0.0
        for trial in state.unfinished.values():
            if not (has_asha and trial.shown_status == "paused" and not trial.repeat):
                missing += 1 - trial.steps / (trial.total_steps or math.inf)
        planned = max(state.planned * state.seeds, len(state.trials))
        return (len(state.trials) - missing) / planned

    def _time_left(self) -> str:
        """Estimate the time left from the pace since the first trial, within any time budget."""
        if not self._pace_start:
            return ""
        start_time, start_fraction = self._pace_start
        spent = time.monotonic() - start_time
        fraction = self._fraction()
        if fraction <= start_fraction or fraction >= 1 or spent < 1:
            return ""
        left = spent * (1 - fraction) / (fraction - start_fraction)
        state, budget = self._state, self._sweep().get("time_budget")
        if state.kind == "sweep" and budget and budget > state.seconds:
            left = min(left, budget - state.seconds)
        return f"about {clock(left)} left"

    def _sweep(self) -> dict[str, Any]:
        return self._state.settings.get("sweep") or {}


class Displays:
    """Shows a job's progress on several consoles at once, such as the terminal and the log."""

    def __init__(self, *displays: Progress) -> None:
        self._displays = displays

    def say(self, text: str, style: str = "") -> None:
        for display in self._displays:
            display.say(text, style)

    def show(self, content: RenderableType) -> None:
        for display in self._displays:
            display.show(content)

    def on_event(self, event: Event) -> None:
        for display in self._displays:
            display.on_event(event)

    def tick(self) -> None:
        for display in self._displays:
            display.tick()

    def close(self) -> None:
        for display in self._displays:
            display.close()


def follow(run: Folder, console: Console) -> JobState:
    """Show a job that another process runs until that has ended, and return its last state."""
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for state in _while_running(run):
                live.update(summary(state, run), refresh=True)
    else:
        due, shown = 0.0, None
        for state in _while_running(run):
            if state.updated != shown and time.monotonic() >= due:
                console.print(summary(state, run), "")
                due, shown = time.monotonic() + _WATCH_PRINT_SECONDS, state.updated
    return current_state(run)


def _while_running(run: Folder) -> Iterator[JobState]:
    """Yield the state while the job is live. Its lock is held a little longer at both ends."""
    follower = Follower(run)
    while is_driven(run):
        state = follower.catch_up()
        if state.is_live:
            yield state
        time.sleep(_WATCH_POLL_SECONDS)
