"""Whole jobs that share a simulated cluster."""

import pytest

from orchestrator.control import events
from tests.control.lab import Lab


def story(job):
    trials = job.state.trials.values()
    return [(t.params, t.status, [(p.step, p.value) for p in t.points]) for t in trials]


def test_an_urgent_job_gets_a_slot_in_seconds_and_no_epoch_is_lost_or_repeated():
    alone = Lab(4)
    undisturbed = alone.add(trials=4, epochs=40)
    alone.run(50)
    lab = Lab(4)
    sweep = lab.add(trials=4, epochs=40)
    lab.run(6)
    urgent = lab.add(trials=4, epochs=5, priority=1)
    lab.run(5)
    assert urgent.first_slot_at - urgent.came_at <= 3
    assert (urgent.state.slots, urgent.state.status, urgent.state.reason) == (4, "running", None)
    assert (sweep.state.slots, sweep.state.status) == (0, "waiting")
    assert "higher priority" in sweep.state.reason
    lab.run(60)
    assert urgent.ended_at < sweep.ended_at
    assert story(sweep) == story(undisturbed)
    assert sweep.workload.epochs_trained == 4 * 40
    assert [(t.attempts, t.losses) for t in sweep.state.searched] == [(2, 0)] * 4


def test_a_trial_that_cannot_pause_runs_to_its_end_and_the_first_to_end_makes_room():
    lab = Lab(2)
    script = lab.add(epochs=30, can_pause=False)
    script.workload.seconds = lambda trial: 1 if trial.number == 1 else 10
    lab.run(5)
    urgent = lab.add(trials=1, priority=1)
    lab.run(10)
    assert urgent.state.status == "waiting" and "cannot pause" in urgent.state.reason
    lab.run(25)
    assert 32 < urgent.first_slot_at < 36
    assert script.count("paused") == 0


@pytest.mark.parametrize("cpus", [1, 2, 3, 4])
def test_two_equal_sweeps_get_equal_slot_time_even_of_an_odd_number_of_slots(cpus):
    lab = Lab(cpus)
    first, second = lab.add(), lab.add()
    lab.run(400)
    total = first.cpu_seconds + second.cpu_seconds
    assert 0.45 <= first.cpu_seconds / total <= 0.55
    assert total > 0.88 * 400 * cpus
    if cpus % 2 == 0:
        assert len(first.places) + len(second.places) <= 1.5 * cpus, (
            "Slots change hands for nothing."
        )


def test_a_short_train_comes_through_two_sweeps_that_fill_the_cluster():
    lab = Lab(2)
    sweeps = [lab.add(epochs=600), lab.add(epochs=600)]
    lab.run(100)
    train = lab.add(trials=1, epochs=5)
    lab.run(30)
    assert train.ended_at - train.came_at < 15
    assert [sweep.state.slots for sweep in sweeps] == [1, 1]


@pytest.mark.parametrize("can_pause", [True, False])
def test_a_stream_of_small_jobs_does_not_starve_one_that_needs_the_whole_cluster(can_pause):
    lab = Lab(2, 2)
    sweep = lab.add(epochs=13, can_pause=can_pause)
    lab.run(5)
    wide = lab.add(trials=1, epochs=5, workers=4)
    for number in range(12):
        lab.add(trials=2, epochs=3, owner="ab"[number % 2], can_pause=can_pause)
        lab.run(3)
    assert wide.ended_at is not None
    lab.run(60)
    assert lab.live() == [sweep] and sweep.state.slots == 4


def test_a_whole_node_is_cleared_for_a_worker_that_needs_one():
    lab = Lab(4, 4, 4)
    small = lab.add(epochs=500)
    lab.run(5)
    large = lab.add(trials=1, epochs=500, cpus=4)
    lab.run(20)
    assert (small.state.slots, large.state.slots, small.count("paused")) == (8, 1, 4)


def test_waiting_does_not_eat_the_time_budget():
    lab = Lab(1)
    lab.add(trials=1, epochs=100, priority=1)
    lab.run(1)
    sweep = lab.add(trials=4, epochs=5, time_budget=30)
    lab.run(140)
    assert [trial.status for trial in sweep.state.searched] == ["completed"] * 4
    assert 20 < sweep.state.seconds < 30


def test_a_waiting_job_can_be_interrupted():
    lab = Lab(1)
    lab.add(priority=1)
    lab.run(1)
    waiting = lab.add()
    lab.run(5)
    waiting.backend.post(events.Interrupted())
    lab.run(1)
    assert waiting.ended_at and waiting.first_slot_at is None


def test_a_sweep_that_promotes_finishes_although_it_gives_way_again_and_again():
    lab = Lab(2)
    sweep = lab.add(trials=9, epochs=9, asha={})
    for _ in range(8):
        lab.run(6)
        lab.add(trials=2, epochs=1, priority=1)
        lab.run(6)
    lab.run(60)
    assert not lab.live()
    assert sweep.state.best.steps == 9
    assert sweep.workload.epochs_trained == sum(trial.steps for trial in sweep.state.searched)


def test_slots_that_only_paused_trials_might_need_go_to_another_job():
    lab = Lab(4)
    sweep = lab.add(trials=4, epochs=200, asha={"grace": 100}, priority=1)
    lab.run(1)
    other = lab.add()
    lab.run(130)
    assert sweep.ended_at is None and other.state.slots == 4 - sweep.state.slots >= 2
