"""Which trial was on which slot, and when.

Time is the job's own running time, so the hours between an interruption and a resume take no room.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.report.chart import Axis
from orchestrator.report.job import JobView
from orchestrator.report.text import clock
from orchestrator.runs.state import Event, JobState

_THINNEST = 0.2
"""Adjacent bars that are thinner than this percentage of the width are drawn as one."""
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


@dataclass
class Span:
    """One stay of a trial on a slot."""

    trial: str
    slot: tuple[int, int] | None
    """The number of resumes before it, and the slot's number. Formats 1 and 2 recorded none."""
    start: float
    end: float | None = None
    outcome: str = "running"


@dataclass
class SlotHistory:
    """The spans of a job, gathered from its events."""

    spans: list[Span] = field(default_factory=list)
    resumes: list[float] = field(default_factory=list)
    _open: dict[str, Span] = field(default_factory=dict)
    _latest: dict[str, Span] = field(default_factory=dict)
    """The last span of each trial."""
    _opened_at: float | None = None

    def add(self, event: Event, state: JobState) -> None:
        """Take in an event that has just been applied to the state."""
        now = state.seconds
        match event["event"]:
            case "leased":
                self._begin(event, now)
            case "paused":
                self._end(event["trial"], now, "lost" if event["lost"] else "paused")
            case "ended" | "failed":
                status = state.trials[event["trial"]].status
                self._end(event["trial"], now, status)
                if span := self._latest.get(event["trial"]):
                    span.outcome = status  # It may have ended while it was paused.
            case "opened" | "closed":
                for trial in list(self._open):
                    self._end(trial, now, "lost")
                self._opened_at = now
            case "restarted":
                self.spans, self.resumes, self._open, self._latest = [], [], {}, {}

    def _begin(self, event: Event, now: float) -> None:
        if self.spans and self._opened_at is not None:
            self.resumes.append(self._opened_at)
        self._opened_at = None
        self._end(event["trial"], now, "lost")
        slot = (len(self.resumes), event["slot"]) if "slot" in event else None
        self._open[event["trial"]] = span = Span(event["trial"], slot, now)
        self._latest[span.trial] = span
        self.spans.append(span)

    def _end(self, trial: str, now: float, outcome: str) -> None:
        if span := self._open.pop(trial, None):
            span.end, span.outcome = now, outcome


@dataclass
class Bar:
    trial: str
    left: float
    right: float
    """`left` and `right` are percentages of the width."""
    style: str
    tip: str
    count: int = 1
    """How many spans it stands for."""


class Timeline(NamedTuple):
    lanes: list[list[Bar]]
    title: str
    ticks: list[tuple[float, str]]
    resumes: list[float]
    styles: set[str]


def timeline(job: JobView, history: SlotHistory, now: float) -> Timeline | None:
    """Lay out the spans. `now` is the job's running time, at which the open ones are cut."""
    if not history.spans:
        return None
    first = history.spans[0].start
    length = max(now - first, 0.001)

    def position(seconds: float) -> float:
        return round(100 * (seconds - first) / length, 2)

    name, size = next((unit for unit in _UNITS if length >= 3 * unit[1]), _UNITS[-1])
    axis = Axis.over(f"{name} of running time", (first / size, (first + length) / size))
    ticks = [(position(value * size), text) for value, text in axis.marks]
    ticks = [(where, text) for where, text in ticks if 0 <= where <= 100]
    lanes = [_bars(job, spans, now, position) for spans in _lanes(history.spans, now)]
    resumes = [position(seconds) for seconds in history.resumes]
    styles = {bar.style for bars in lanes for bar in bars}
    return Timeline(lanes, axis.title, ticks, resumes, styles)


def _lanes(spans: list[Span], now: float) -> list[list[Span]]:
    """Keep each slot's spans in one lane. A new slot takes the first lane that has become free."""
    by_slot: dict[tuple[int, int] | int, list[Span]] = {}
    for index, span in enumerate(spans):
        by_slot.setdefault(span.slot or index, []).append(span)
    lanes: list[list[Span]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for of_slot in by_slot.values():
        while busy and busy[0][0] <= of_slot[0].start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lane = heapq.heappop(free)
        lanes[lane] += of_slot
        last_end = of_slot[-1].end
        heapq.heappush(busy, (now + 1 if last_end is None else last_end, lane))
    return lanes


def _bars(
    job: JobView, spans: list[Span], now: float, position: Callable[[float], float]
) -> list[Bar]:
    bars: list[Bar] = []
    for span in spans:
        end = now if span.end is None else span.end
        left, right = position(span.start), position(end)
        outcome = span.outcome
        if span.end is None and job.state.trials[span.trial].status != "running":
            outcome = "lost"  # Its driver was killed.
        is_best = job.is_sweep and job.best is not None and job.best.key == span.trial
        style = "winner" if is_best else outcome
        if bars and bars[-1].style == style and right - bars[-1].left < _THINNEST:
            bars[-1].right = right
            bars[-1].count += 1
            bars[-1].tip = f"Trial {bars[-1].trial} and {bars[-1].count - 1} more, {outcome}"
        else:
            wording = "cut short" if outcome == "lost" else outcome
            tip = f"Trial {span.trial}, {wording}: {clock(end - span.start)}"
            bars.append(Bar(span.trial, left, right, style, tip))
    return bars
