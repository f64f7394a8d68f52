"""Promotion ASHA, through the controller on the simulated backend."""

import io
import math
import random

import pytest

from orchestrator.control import events
from orchestrator.control.simulated_backend import Workload
from orchestrator.report.console import Progress, open_console
from orchestrator.search.promotion import MOST_PAUSED
from tests.control.simulation import Turn, sweep_of

EPOCHS = 20
FIRST_RUNG = {"grace": 1}


def noisy(trial):
    """Early scores say something of late ones, but not all."""
    chance = random.Random(trial.number)
    level = chance.random()
    return [level + chance.random() / epoch for epoch in range(1, EPOCHS + 1)]


def turn_of(kept=None, workload=None, nodes=1, **sweep):
    experiment = sweep_of(**{"search": "random", "asha": FIRST_RUNG} | sweep)
    return Turn(experiment, [] if kept is None else kept, workload or Workload(noisy), nodes=nodes)


def new_validations(journal):
    found = ((e["trial"], e["step"]) for e in journal if e["event"] == "validated")
    return list(dict.fromkeys(found))


def by_the_paper(curves, factor=3, levels=(1, 3, 9)):
    """Algorithm 2 of Li et al. 2020 on one worker, up to the draw of the last trial."""
    rungs, promoted, order = {level: [] for level in levels}, set(), []

    def train(number, start, end):
        order.extend((str(number), epoch) for epoch in range(start + 1, end + 1))
        if end in rungs:
            rungs[end].append((curves[number][end - 1], number))

    drawn = 0
    while drawn < len(curves):
        for level, end in reversed(list(zip(levels, [*levels[1:], EPOCHS], strict=True))):
            top = sorted(rungs[level])[: len(rungs[level]) // factor]
            due = [number for _, number in top if (number, level) not in promoted]
            if due:
                promoted.add((due[0], level))
                train(due[0], level, end)
                break
        else:
            train(drawn, 0, levels[0])
            drawn += 1
    return order


def test_trials_train_in_the_order_of_the_papers_algorithm():
    turn = turn_of(trials=200)
    state = turn.run()
    expected = by_the_paper([noisy(trial) for trial in state.searched])
    assert new_validations(turn.journal.kept)[: len(expected)] == expected


@pytest.mark.parametrize("nodes", [1, 3, 50])
@pytest.mark.parametrize("trials", [1, 2, 3, 8, 24])
def test_the_leaders_train_to_their_end(trials, nodes):
    state = turn_of(trials=trials, nodes=nodes).run()
    leaders = state.ranked()[:2]
    assert [(trial.status, trial.steps) for trial in leaders] == [("completed", EPOCHS)] * len(
        leaders
    )
    assert {trial.steps for trial in state.searched} <= {1, 3, 9, EPOCHS}


def test_a_trial_that_leads_from_a_low_rung_is_finished_too():
    def curve(trial):
        """Trial 7 has the best score of all, between two rungs at which it looks poor."""
        return [0.1, 0.0, *[5.0] * 18] if trial.number == 7 else [1 + trial.number] * EPOCHS

    state = turn_of(workload=Workload(curve), trials=12).run()
    assert (state.best.number, state.best.status) == (7, "completed")


def test_a_leader_that_diverges_gives_way_to_the_next():
    def curve(trial):
        scores = [trial.number + 1 / epoch for epoch in range(1, EPOCHS + 1)]
        return [*scores[:15], None] if trial.number < 2 else scores

    state = turn_of(workload=Workload(curve), trials=8).run()
    assert [trial.status for trial in state.searched[:3]] == ["diverged", "diverged", "completed"]


def test_checkpoints_are_kept_for_few_trials_however_many_there_are():
    workload, most = Workload(noisy), []

    def seconds(trial):
        most.append(sum(key not in workload.outcomes for key in workload.checkpoints))
        return 0.01

    workload.seconds = seconds
    state = turn_of(workload=workload, trials=600).run()
    assert max(most) <= 3 * MOST_PAUSED + 2
    assert all(state.trials[key].status == "completed" for key in workload.checkpoints)


def test_an_extended_sweep_trains_a_dismissed_trial_again():
    def curve(trial):
        """Every later trial is worse, so that the earlier ones come into the best third."""
        return [trial.number + 1 / epoch for epoch in range(1, EPOCHS + 1)]

    kept, workload = [], Workload(curve)
    first = turn_of(kept, workload, trials=6).run().searched[3]
    assert (first.status, first.steps, "3" in workload.checkpoints) == ("stopped", 1, False)
    later = turn_of(kept, workload, trials=12).run().searched[3]
    assert (later.status, later.steps) == ("stopped", 3)
    assert [point.value for point in later.points] == curve(later)[:3]
    starts = [e["step"] for e in kept if e["event"] == "started" and e["trial"] == "3"]
    assert starts == [0, 0]


def test_a_trial_that_the_user_has_stopped_is_never_promoted():
    def curve(trial):
        return [trial.number + 1 / epoch for epoch in range(1, EPOCHS + 1)]

    turn = turn_of(workload=Workload(curve, lambda _: 1), trials=9)
    turn.backend.after(1.5, lambda: turn.backend.post(events.StopRequested("0")))
    state = turn.run()
    assert (state.searched[0].status, state.searched[0].steps) == ("stopped", 1)
    assert state.searched[1].status == "completed"


@pytest.mark.parametrize("nodes", [1, 4])
@pytest.mark.parametrize("budget", [25, 40, 70, 150])
def test_under_a_time_budget_the_winner_finishes_within_it(budget, nodes):
    workload = Workload(noisy, lambda _: 1)
    state = turn_of(workload=workload, nodes=nodes, trials=10**4, time_budget=budget).run()
    assert state.best.status == "completed"
    assert budget - 1.25 * EPOCHS - 3 <= state.seconds <= budget
    assert not state.unfinished and state.planned == len(state.searched)


def test_a_budget_too_short_for_one_training_is_spent_on_the_search():
    state = turn_of(workload=Workload(noisy, lambda _: 1), trials=100, time_budget=12).run()
    assert math.isclose(state.seconds, 12, abs_tol=1.5)
    assert len(state.searched) > 3 and not state.unfinished


def test_trials_that_end_long_before_their_limit_leave_the_budget_to_the_search():
    """As with patience: each plans 10,000 epochs, and ends after 20."""
    workload = Workload(noisy, lambda _: 1, planned_epochs=10_000)
    state = turn_of(workload=workload, trials=10**4, time_budget=200).run()
    assert state.best.status == "completed"
    assert 150 <= state.seconds <= 200


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("budget", [32, 60, 100])
def test_code_of_unknown_length_has_a_finished_winner_and_uses_its_budget(budget, nodes):
    workload = Workload(noisy, lambda _: 1, planned_epochs=0)
    state = turn_of(workload=workload, nodes=nodes, trials=10**4, time_budget=budget).run()
    assert state.best.status == "completed"
    assert budget - 1.25 * EPOCHS - 3 <= state.seconds <= budget


@pytest.mark.parametrize("number", range(4))
def test_a_paused_trial_can_be_stopped_before_a_resume_has_taken_it_up(number):
    def curve(trial):
        return [trial.number + 1 / epoch for epoch in range(1, EPOCHS + 1)]

    kept, workload = [], Workload(curve, lambda _: 1)
    turn = turn_of(kept, workload, trials=9)
    turn.backend.after(6.5, lambda: turn.backend.post(events.Interrupted()))
    assert turn.run().searched[number].shown_status == "paused"
    state = turn_of(kept, workload, trials=9).run(events.StopRequested(str(number)))
    assert state.searched[number].status == "stopped"
    assert "completed" in [trial.status for trial in state.ranked()[:2]] and not state.unfinished


def test_the_console_counts_paused_trials_and_expects_no_more_of_them(monkeypatch):
    """Half of the trials have been drawn, and most of them wait at a rung."""
    turn = turn_of(workload=Workload(noisy, lambda _: 1), trials=10)
    turn.backend.after(9.5, lambda: turn.backend.post(events.Interrupted()))
    state, now, said = turn.run(), [0], io.StringIO()
    assert [trial.shown_status for trial in state.searched] == ["paused"] * 5

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    progress = Progress(state, open_console(said), open_console(said))
    progress._pace_start, now[0] = (0, 0), 60
    progress.tick()
    assert said.getvalue() == "0 of 10 trials: 5 paused  (about 1 min 0 s left)\n"
    state.settings, now[0] = {"sweep": {"time_budget": state.seconds + 20}}, 90
    progress.tick()
    assert said.getvalue().endswith("(about 20 s left)\n")
