"""The controller through 1,000 seeded schedules of kills, hangs, lost nodes and resumes."""

import contextlib
import functools
import random
from collections import Counter

import pytest

from orchestrator.control import events
from orchestrator.control.simulated_backend import Workload
from orchestrator.search import promotion
from orchestrator.search.planner import Planner
from tests.control.simulation import DriverKilled, TakesTurns, Turn, bowl, sweep_of

TRIALS, EPOCHS, TIMEOUT = 6, 5, 1.5
PAUSING = "ray.tune.schedulers.FIFOScheduler"
"""Only a name: `TakesTurns` stands in for it."""
STOPPING, PROMOTING = {"grace": 1, "promote": False}, {"grace": 1, "promote": True}
KINDS = {
    "serial": {"concurrency": 1, "asha": STOPPING},
    "serial and promoting": {"concurrency": 1, "asha": PROMOTING},
    "serial and confirmed": {"concurrency": 1, "asha": STOPPING, "confirm": {"top": 2, "seeds": 2}},
    "parallel": {"asha": STOPPING},
    "parallel and promoting": {"asha": PROMOTING},
    "without a scheduler": {"asha": False},
    "pausing": {"scheduler": PAUSING},
}


@functools.cache
def experiment_for(kind, workers=1):
    scaling = {"timeout": TIMEOUT, "max_failures": 100, "cpus_per_worker": 1, "workers": workers}
    return sweep_of(scaling, trials=TRIALS, **KINDS[kind])


def curve(trial):
    if trial.number == 2:
        return "its own error"
    return [*bowl(trial)[:2], None] if trial.number == 4 else bowl(trial, EPOCHS)


def story(state):
    return [(t.key, t.params, t.status, t.steps, t.verdicts) for t in state.trials.values()]


@functools.cache
def unbroken(kind):
    return story(Turn(experiment_for(kind), [], Workload(curve)).run())


def strike(turn, chance, may_stop):
    """One fault, of any kind."""
    backend = turn.backend
    faults = ["kill", "kill", "hang", "lose nodes", "block", "signal", "kill the driver", "stop"]
    fault = chance.choice(faults)
    slot = chance.choice(list(backend.slots) or [None])
    if fault == "kill" and slot is not None:
        backend.kill(slot)
    elif fault == "hang" and slot is not None and backend.slots[slot].shape.workers == 1:
        backend.hang(slot)
    elif fault == "lose nodes":
        backend.set_nodes(chance.randrange(3))
        backend.after(chance.uniform(0, 0.5), lambda: backend.set_nodes(3))
    elif fault == "block":
        backend.block(chance.uniform(0, 4 * TIMEOUT))
    elif fault == "signal":
        backend.post(events.Interrupted())
    elif fault == "kill the driver":
        turn.kill_driver()
    elif fault == "stop" and may_stop:
        backend.post(events.StopRequested(str(chance.randrange(TRIALS))))


def play(seed):
    """Resumes the job until it is finished. Returns its kind and its last turn."""
    chance = random.Random(seed)
    kind = chance.choice(list(KINDS))
    experiment = experiment_for(kind, workers=chance.choice([1, 1, 2]))
    every = chance.choice([None, 1, 2])
    workload = Workload(curve, lambda _: chance.uniform(0.01, 0.05), checkpoint_every=every)
    kept, faults = [], chance.randrange(1, 9)
    while True:
        turn = Turn(experiment, kept, workload, nodes=3, latency=lambda: chance.uniform(0, 0.03))
        if kind == "pausing":
            turn.backend.scheduler = TakesTurns(turn.backend, lambda: chance.uniform(0.04, 0.2))
        for _ in range(faults):
            fault = functools.partial(strike, turn, chance, may_stop="serial" not in kind)
            turn.backend.after(chance.uniform(0, 0.7), fault)
        faults //= 2
        try:
            turn.run()
        except DriverKilled:
            kept += turn.journal.unsynced[: chance.randrange(len(turn.journal.unsynced) + 1)]
            continue
        if not Planner(experiment, turn.journal).outstanding():
            return kind, turn


def assert_no_result_is_lost_or_doubled(turn):
    state, journal = turn.state, turn.journal.kept
    assert [trial.number for trial in state.searched] == list(range(TRIALS))
    endings = Counter(e["trial"] for e in journal if e["event"] in ("ended", "failed"))
    reopenings = Counter(e["trial"] for e in journal if e["event"] == "promoted" and e["retrains"])
    assert endings == {key: 1 + reopenings[key] for key in state.trials}
    for trial in state.trials.values():
        points = [(point.step, point.value) for point in trial.points]
        if trial.stop_requested and trial.status == "stopped":
            assert points == list(enumerate(bowl(trial, EPOCHS), 1))[: len(points)]
        elif trial.number == 2:
            assert (trial.status, trial.error, points) == ("failed", "its own error", [])
        else:
            scores = [score for score in curve(trial)[: trial.steps] if score is not None]
            assert points == list(enumerate(scores, 1))
            assert trial.metrics == {"val/loss": scores[-1]}
            assert (trial.status == "stopped") == (trial.steps < len(curve(trial)))
        verdicts = {
            (e["step"], e["proceed"])
            for e in journal
            if e["event"] == "validated" and e["trial"] == trial.key
        }
        assert verdicts == set(trial.verdicts.items()), "A validation has two verdicts."


def assert_no_slot_leaks(turn):
    """One stays for the winner's test, and none after that."""
    if turn.controller.is_interrupted:  # Its backend is closed with whatever it has.
        return
    assert len(turn.backend.slots) <= 1
    winner = turn.state.best
    turn.journal.record("won", trial=winner.key)
    with contextlib.suppress(DriverKilled):  # Some faults are still to come.
        turn.run(events.TestRequested(winner.key))
        assert turn.controller.is_interrupted or turn.backend.slots == {}


@pytest.mark.parametrize("hundred", range(10))
def test_no_schedule_of_faults_changes_what_a_sweep_finds(hundred, monkeypatch):
    monkeypatch.setattr(promotion, "MOST_PAUSED", 1)  # so that six trials see dismissals too
    for seed in range(100 * hundred, 100 * hundred + 100):
        print("The seed is", seed)
        kind, turn = play(seed)
        assert_no_result_is_lost_or_doubled(turn)
        if "serial" in kind:
            assert story(turn.state) == unbroken(kind)
        assert_no_slot_leaks(turn)
