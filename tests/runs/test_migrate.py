"""Old journals, as their readers see them."""

import pytest

from orchestrator.runs.migrate import Upgrader
from orchestrator.runs.state import BestCopy, JobState

FIRST_DEFAULTS = {
    "train": {"compile": False},
    "sweep": {"search": "random", "asha": {"grace": 1, "promote": False}},
}


def first_events(kind="sweep", metric="val/loss", mode="min", **settings):
    """With only the fields of format 1."""
    job = {"format": 1, "id": "a", "kind": kind, "metric": metric, "mode": mode}
    return [
        {"event": "job", **job, "written_choices": {}, "provenance": {}},
        {"event": "opened", "settings": settings, "planned": 1, "tracking_uri": None},
        {"event": "trial", "number": 0, "repeat": 0, "draw": {}, "params": {}},
        {"event": "leased", "trial": "0"},
    ]


def folded(events):
    state, upgrader = JobState(), Upgrader()
    for event in events:
        for upgraded in upgrader.upgrade(event | {"time": 0.0}):
            state.apply(upgraded)
    return state


def test_a_journal_of_format_1_gets_the_fields_of_today():
    tested = {"event": "tested", "trial": "0", "metrics": {"test/loss": 1.0}}
    state = folded([*first_events(name="churn"), tested])
    assert (state.name, state.objectives) == ("churn", {"val/loss": "min"})
    assert state.settings == {"name": "churn", **FIRST_DEFAULTS}
    assert state.own_metrics == {"0": None}


@pytest.mark.parametrize("kind", ["train", "sweep"])
def test_a_job_keeps_a_direction_that_the_name_of_its_metric_would_turn(kind):
    section = {"metric": "val/accuracy"}
    state = folded(first_events(kind, "val/accuracy", "min", **{kind: section}))
    assert state.settings[kind] == FIRST_DEFAULTS[kind] | {"metric": "val/accuracy", "mode": "min"}


def test_an_old_winner_counts_as_copied_and_a_recorded_copy_keeps_its_files():
    won, again = {"event": "won", "trial": "0"}, {"event": "leased", "trial": "0"}
    copied = {"event": "copied", "trial": "0", "files": [["model.json", "1f"]]}
    assert folded([*first_events(), won]).best_copy == BestCopy("0", 1, {})
    assert folded([*first_events(), copied, won]).best_copy.files == {"model.json": "1f"}
    assert folded([*first_events(), copied, won, again, won]).best_copy == BestCopy("0", 2, {})
