"""Whole jobs on the simulated backend, with a journal in memory."""

import math

from orchestrator import Experiment
from orchestrator.config.resolved import ranking_of
from orchestrator.control.commands import Record
from orchestrator.control.controller import Controller
from orchestrator.control.loop import Loop
from orchestrator.control.simulated_backend import SimulatedBackend
from orchestrator.control.trials import ON_A_SLOT, Phase
from orchestrator.runs.journal import FORMAT
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.state import ENDED, JobState
from orchestrator.search.messages import Announce, Decided, Report, Retire
from orchestrator.search.replay import Replay

RATES = {"optimizer.lr": {"loguniform": [1e-4, 1]}}
LONGEST_SECONDS = 10_000


class DriverKilled(Exception):
    pass


def sweep_of(scaling=None, **sweep):
    settings = {"model": "mlp", "data": {"train": "builtin:digits"}, "scaling": scaling or {}}
    return Experiment.from_dict(settings | {"sweep": {"space": RATES, **sweep}})


def bowl(trial, epochs=5):
    """Best at a rate of 0.01, and better with every epoch."""
    distance = abs(math.log10(trial.params["optimizer.lr"]) + 2) + trial.repeat / 100
    return [distance + 1 / epoch for epoch in range(1, epochs + 1)]


class MemoryJournal(Recorder):
    """Only what has been synced is in `kept`, and outlives a kill."""

    def __init__(self, kept, clock):
        state = JobState()
        for event in kept:
            state.apply(event)
        super().__init__(state, clock, self.append)
        self.kept, self.unsynced = kept, []

    def append(self, entry):
        self.unsynced.append(entry)

    def sync(self):
        self.kept += self.unsynced
        self.unsynced = []


class ListeningSearcher:
    def __init__(self, inner, once):
        self.inner, self.once = inner, once

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def on_result(self, trial, result):
        self.once("the searcher learns", trial.key, result["step"])
        self.inner.on_result(trial, result)

    def on_complete(self, trial, last, failed):
        self.once("the searcher concludes", trial.key)
        self.inner.on_complete(trial, last, failed)


class CheckedController(Controller):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.happened = set()
        self._search._searcher = ListeningSearcher(self._search._searcher, self.once)

    def once(self, *what):
        assert what not in self.happened, f"Twice: {what}"
        self.happened.add(what)

    def handle(self, event, now):
        commands = super().handle(event, now)
        for command in commands:
            if isinstance(command, Report):
                self.once("the scheduler sees", command.trial, command.result["step"])
            elif isinstance(command, Announce | Retire):
                promoted_at = self._state.trials[command.trial].promoted_at
                self.once(type(command), command.trial, promoted_at)
            elif isinstance(command, Record) and command.entry["event"] == "validated":
                record = self._state.trials[command.entry["trial"]]
                self.once("an attempt records", record.key, record.attempts, command.entry["step"])
        assert now < LONGEST_SECONDS, "The job does not come to an end."
        at_work = {slot.work.trial.key: slot.number for slot in self.slots if slot.work}
        assert at_work == {trial.key: trial.slot for trial in self.trials.within(*ON_A_SLOT)}
        training = {trial.key: trial for trial in self.trials if trial.action == "train"}
        assert training.keys() == self._state.unfinished.keys()
        for trial in training.values():
            assert trial.record.status not in ENDED
            assert (trial.record.status == "running") == (trial.phase in ON_A_SLOT)
            assert bool(trial.validation) == (trial.phase in (Phase.WAITING, Phase.ORPHANED))
        return commands


class Turn:
    """One process's turn at the job whose journal is `kept`."""

    def __init__(self, experiment, kept, workload, kind="sweep", **cluster):
        self.journal = journal = MemoryJournal(kept, lambda: journal.state.updated)
        self.state = journal.state
        if not kept:
            metric, mode = ranking_of(experiment, kind)
            known = {"metric": metric, "mode": mode, "objectives": [[metric, mode]]}
            known |= {"written_choices": {}, "provenance": {}, "python_arguments": {}}
            journal.record("job", format=FORMAT, id="1", kind=kind, code_digests={}, **known)
        planned = experiment.sweep.planned_trials if kind == "sweep" else 1
        place = {
            "name": "job",
            "values": {},
            "check_digits": {},
            "folder": "",
            "tracking_uri": None,
        }
        journal.record("opened", settings={}, planned=planned, **place)
        journal.sync()
        self.backend = SimulatedBackend(experiment, self.state, workload, **cluster)
        replay = Replay(self.state, kept)
        self.controller = CheckedController(experiment, self.state, replay, self.backend.sizing)
        self.backend.open_scheduler(replay)

    def run(self, *first):
        Loop(self.controller, self.backend, self.journal, list).run(*first)
        return self.state

    def kill_driver(self):
        raise DriverKilled


class TakesTurns:
    """A scheduler that pauses each trial at its second result, and lets it go on after a while."""

    def __init__(self, backend, seconds):
        self.backend, self.seconds = backend, seconds

    def answer(self, command):
        if isinstance(command, Announce) and command.earlier:
            return [Decided(command.trial, "continue", command.earlier[-1]["step"])]
        if not isinstance(command, Report):
            return []
        go_on = Decided(command.trial, "continue", command.result["step"])
        if command.result["training_iteration"] != 2:
            return [go_on]
        self.backend.after(self.seconds(), lambda: self.backend.post(go_on))
        return [Decided(command.trial, "pause", command.result["step"])]
