"""The timeline, against spans that are worked out by hand."""

from orchestrator.dashboard.timeline import SlotHistory, timeline
from orchestrator.report.job import JobView
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder

OPENED = {"settings": {}, "values": {}, "name": "", "folder": "", "check_digits": {}}
FIELDS = {
    "opened": OPENED | {"planned": 9, "tracking_uri": None},
    "paused": {"reason": None, "lost": False},
    "ended": {"status": "completed", "reason": None, "steps": 1, "best_step": None, "metrics": {}},
}


def drawn(now, *events):
    """Each event is a time, a kind, and perhaps a trial and a slot."""
    state, history = JobState(kind="sweep"), SlotHistory()
    for time, kind, *rest in [(0, "opened"), *events]:
        if rest and str(rest[0]) not in state.trials:
            new = {"number": rest[0], "repeat": 0, "draw": {}, "params": {}}
            state.apply({"event": "trial", "time": time, **new})
        event = {"event": kind, "time": time, **FIELDS.get(kind, {})}
        event |= dict(zip(("trial", "slot"), [*map(str, rest[:1]), *rest[1:]], strict=False))
        state.apply(event)
        history.add(event, state)
    return timeline(JobView(state, Folder("/run")), history, now)


def bars(found):
    return [[(int(b.trial), b.left, b.right, b.style) for b in lane] for lane in found.lanes]


def test_a_paused_trial_has_a_span_on_each_slot_and_a_new_slot_takes_a_free_lane():
    found = drawn(
        100,
        *[(0, "leased", 0, 7), (10, "leased", 1, 8), (20, "paused", 0), (30, "ended", 1)],
        *[(40, "leased", 0, 8), (50, "leased", 2, 9), (60, "ended", 2)],
    )
    assert bars(found) == [
        [(0, 0, 20, "paused"), (2, 50, 60, "completed")],
        [(1, 10, 30, "completed"), (0, 40, 100, "running")],
    ]


def test_the_time_before_a_resume_takes_no_room_and_old_journals_get_lanes():
    found = drawn(
        100,
        *[(0, "leased", 0), (0, "leased", 1), (40, "ended", 1)],
        *[(9000, "opened"), (9010, "leased", 0), (9060, "ended", 0)],
    )
    assert bars(found) == [
        [(0, 0, 40, "lost"), (0, 50, 100, "completed")],
        [(1, 0, 40, "completed")],
    ]
    assert found.resumes == [40]


def test_spans_too_thin_to_see_are_drawn_together_and_none_is_dropped():
    events = [((n, "leased", n, 0), (n + 1, "ended", n)) for n in range(3000)]
    [lane] = drawn(3000, *(event for pair in events for event in pair)).lanes
    assert len(lane) < 700 and sum(bar.count for bar in lane) == 3000
    assert (lane[0].left, lane[-1].right) == (0, 100)
