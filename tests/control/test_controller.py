"""The controller's policies, on the simulated backend."""

import re
from pathlib import Path

import pytest

from orchestrator import RunError
from orchestrator.control import commands, events
from orchestrator.control.simulated_backend import Workload
from orchestrator.control.trials import TRANSITIONS, Phase
from orchestrator.failure import Failure
from orchestrator.search.messages import Report
from orchestrator.worker.protocol import WorkerMessage
from tests.control.simulation import Turn, bowl, sweep_of


def turn_of(curve=bowl, seconds=0.1, nodes=1, scaling=None, **sweep):
    workload = Workload(curve, lambda _: seconds, checkpoint_every=1)
    return Turn(sweep_of(scaling, **sweep), [], workload, nodes=nodes)


def endings(state):
    return [(trial.status, trial.steps) for trial in state.searched]


def spy(turn, kind):
    """The commands of a kind that the backend is given."""
    seen, execute = [], turn.backend.execute

    def noting(given):
        seen.extend(command for command in given if isinstance(command, kind))
        execute(given)

    turn.backend.execute = noting
    return seen


def test_the_manuals_table_of_phases_is_the_controllers():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    section = page.partition("## A trial's phases")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", section, re.M)
    table = {Phase(name): set(map(Phase, re.findall(r"`(\w+)`", to))) for name, to in rows}
    assert table == TRANSITIONS


def test_64_trials_run_at_once_and_no_more():
    turn = turn_of(nodes=100, trials=300, concurrency=64, search="bayes", asha={"promote": False})
    turn.run()
    running, most = 0, 0
    for event in turn.journal.kept:
        running += {"leased": 1, "ended": -1}.get(event["event"], 0)
        most = max(most, running)
    assert (most, running, len(turn.state.searched)) == (64, 0, 300)


@pytest.mark.parametrize(
    ("sweep", "first_rungs"),
    [
        ({}, [2, 6, 18]),
        ({"asha": {"grace": 2, "reduction_factor": 2}}, [2, 4, 8]),
        ({"asha": False}, []),
    ],
)
def test_a_worker_waits_only_at_the_rungs(sweep, first_rungs):
    turn = turn_of(trials=1, **sweep)
    starts = spy(turn, commands.StartTrial)
    turn.run()
    assert sorted(starts[0].rungs)[:3] == first_rungs


def test_a_worker_is_answered_only_once_its_validation_is_in_the_journal():
    turn = turn_of(trials=3, asha=False)
    execute, checked = turn.backend.execute, []

    def checking(given):
        if any(isinstance(command, commands.Answer) for command in given):
            checked.append(list(turn.journal.unsynced))
        execute(given)

    turn.backend.execute = checking
    turn.run()
    assert checked == [[]] * 15


def test_a_hung_trial_goes_on_with_new_workers_after_the_timeout():
    turn = turn_of(trials=1, scaling={"timeout": 30})
    turn.backend.after(0.25, lambda: turn.backend.hang(0))
    assert endings(turn.run()) == [("completed", 5)]
    [lost] = [event for event in turn.journal.kept if event["event"] == "paused"]
    assert "no sign of progress for 30 s" in lost["reason"]
    assert lost["time"] == pytest.approx(30.3, abs=0.15)


def test_trials_wait_while_the_store_is_away_for_longer_than_the_timeout():
    turn = turn_of(trials=2, nodes=2, seconds=20, asha=False, scaling={"timeout": 30})
    turn.backend.after(25, lambda: turn.backend.block(200))
    assert endings(turn.run()) == [("completed", 5)] * 2
    assert [trial.attempts for trial in turn.state.searched] == [1, 1]


def test_ranks_that_give_up_on_each_other_during_an_outage_are_not_counted():
    turn = turn_of(trials=1, seconds=20, scaling={"timeout": 30, "workers": 2, "max_failures": 0})
    turn.backend.after(25, lambda: turn.backend.block(200))
    turn.backend.after(226, lambda: turn.backend.kill(0))
    assert endings(turn.run()) == [("completed", 5)]
    assert (turn.state.searched[0].attempts, turn.state.searched[0].losses) == (2, 0)


def test_a_trial_is_given_up_after_max_failures_and_the_others_go_on():
    turn = turn_of(trials=2, asha=False, scaling={"max_failures": 2})
    for slot in range(3):
        turn.backend.after(0.05 * (slot + 1), lambda slot=slot: turn.backend.kill(slot))
    assert endings(turn.run()) == [("failed", 0), ("completed", 5)]
    assert turn.state.searched[0].error.startswith("Given up, as scaling.max_failures is 2")


def test_workers_that_never_start_end_the_job():
    turn = Turn(sweep_of({"max_failures": 1}, trials=1), [], Workload(bowl), latency=lambda: 100)
    for slot in range(2):
        turn.backend.after(slot + 1, lambda slot=slot: turn.backend.kill(slot))
    with pytest.raises(RunError, match="The workers could not be started: A worker died"):
        turn.run()


def test_slow_workers_are_not_put_down_to_a_busy_cluster():
    turn = Turn(sweep_of(trials=1, asha=False), [], Workload(bowl), latency=lambda: 200)
    assert (endings(turn.run()), turn.state.notices) == ([("completed", 5)], [])


def test_a_job_that_has_no_slot_says_so_and_can_be_stopped():
    turn = turn_of(trials=3)
    turn.backend.set_nodes(0)
    turn.backend.after(5, lambda: turn.backend.post(events.StopRequested("0")))
    turn.backend.after(9, lambda: turn.backend.post(events.Interrupted()))
    assert endings(turn.run()) == [("stopped", 0), ("pending", 0)]
    assert turn.state.notices[0].startswith("Waiting for the cluster to grow")
    assert turn.backend.now() == pytest.approx(9, abs=0.2)


def test_nodes_that_join_are_used_and_slots_go_when_no_trial_is_left():
    turn = turn_of(trials=5, seconds=1, asha=False)
    turn.backend.after(1, lambda: turn.backend.set_nodes(3))
    sizes = []
    for second in (0.5, 2, 10.5):
        turn.backend.after(second, lambda: sizes.append(len(turn.backend.slots)))
    turn.run()
    assert sizes == [1, 3, 1]


@pytest.mark.parametrize("imports_at_first", [True, False])
def test_code_is_blamed_for_a_second_import_only_if_a_first_one_works(imports_at_first):
    turn = turn_of(lambda trial: bowl(trial) if imports_at_first else "no such file", trials=1)
    execute, declined = turn.backend.execute, []

    def declining(given):
        starts = [command for command in given if isinstance(command, commands.StartTrial)]
        if starts and not declined:
            declined.append(WorkerMessage(state="declined", failure=Failure("no such file")))
            turn.backend.post(events.WorkerReported(starts[0].slot, 0, declined[0]))
            given = [command for command in given if command not in starts]
        execute(given)

    turn.backend.execute = declining
    [trial] = turn.run().searched
    blamed = any("cannot be imported twice" in text for text in turn.state.notices)
    assert (blamed, trial.error) == ((True, None) if imports_at_first else (False, "no such file"))


def test_a_trial_that_was_drawn_in_time_does_not_start_once_the_time_is_spent():
    fifo = "ray.tune.schedulers.FIFOScheduler"
    turn = turn_of(trials=3, seconds=25, scheduler=fifo, time_budget=60)
    assert endings(turn.run()) == [("stopped", 3), ("stopped", 0)]


def one_at_a_time():
    from ray.tune.search import ConcurrencyLimiter
    from ray.tune.search.optuna import OptunaSearch

    return ConcurrencyLimiter(OptunaSearch(seed=0), max_concurrent=1)


def test_the_searcher_hears_of_a_trial_that_is_stopped_just_after_a_resume():
    experiment, kept = sweep_of(trials=3, search=f"{__name__}:one_at_a_time"), []
    turn = Turn(experiment, kept, Workload(bowl))
    turn.backend.after(0.025, lambda: turn.backend.post(events.Interrupted()))
    assert [trial.status for trial in turn.run().searched] == ["pending"]
    state = Turn(experiment, kept, Workload(bowl)).run(events.StopRequested("0"))
    assert (state.searched[0].status, len(state.searched), state.unfinished) == ("stopped", 3, {})


def test_the_scheduler_sees_only_the_results_that_it_can_act_on():
    turn = turn_of(trials=1, asha={"grace": 1})
    reports = spy(turn, Report)
    turn.run()
    assert [report.result["training_iteration"] for report in reports] == [1, 3]
